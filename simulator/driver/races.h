#pragma once

#include "simulator/driver/footprint.h"
#include "simulator/driver/range_map.h"
#include "simulator/driver/stream.h"

namespace gradplan::simulator {

/// Finds races between streams from what is sure to happen before what, and so whatever order the work runs
/// in.
class RaceDetector {
 public:
  /// Notes the work that will be the stream's next. Throws a Fault if it conflicts with earlier work that
  /// neither the stream nor the host has waited for.
  void add(const Footprint& footprint, const Stream& stream, const Clock& host);

 private:
  struct Access {
    uintptr_t stream = 0;
    uint64_t position = 0;
    bool writes = false;
    std::shared_ptr<const std::string> name;
  };

  /// The latest write, and each stream's latest read since.
  using History = std::vector<Access>;

  std::map<const Region*, RangeMap<History>> histories_;  ///< Pinned memory is under null, by its address.
};

}  // namespace gradplan::simulator

#pragma once

#include <optional>

#include "simulator/driver/footprint.h"
#include "simulator/driver/range_map.h"

namespace gradplan::simulator {

/// Which buffer has each byte of an arena, so that a buffer never inherits initialised bytes from another.
///
/// A buffer is known by the range that kernels declare for it. Several launches may write parts of one, so a
/// write-only argument clears only the bytes whose tenant is some other range.
class Tenants {
 public:
  /// Call it just before the work runs.
  void move_in(const Footprint& footprint);
  void forget(const Region* region) { tenants_.erase(region); }

 private:
  /// Its first byte and its size. Bytes that a copy or a library wrote last have none.
  using Tenant = std::optional<std::pair<uint64_t, uint64_t>>;

  std::map<const Region*, RangeMap<Tenant>> tenants_;
};

}  // namespace gradplan::simulator

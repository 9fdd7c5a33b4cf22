#pragma once

#include <random>

#include "simulator/driver/races.h"

namespace gradplan::simulator {

/// Runs a context's streams, and only while the host waits.
///
/// With seed 0, work runs as late as CUDA allows: only if what the host waits for needs it. With any other,
/// the streams take turns in a random order, in which one may run far ahead of the others.
class Scheduler {
 public:
  explicit Scheduler(uint64_t seed) : is_lazy_(seed == 0), random_(seed) {}

  /// Throws a Fault if the work races with earlier work.
  void push(const std::shared_ptr<Stream>& stream, Stream::Work work, std::vector<Marker> after = {},
            const Footprint& footprint = {});

  void wait(const Marker& marker);
  void wait_for_all();
  /// For the Query calls. Says no the first time that it is asked about unfinished work, and then waits.
  bool poll(const Marker& marker);
  bool has_waited_for(const Marker& marker) const;
  /// Whether work is running for a Query call, from which a real host would have returned.
  bool is_polling() const { return is_polling_; }

  /// Those with work that the host has not waited for.
  const std::vector<std::shared_ptr<Stream>>& busy_streams() const { return busy_streams_; }

 private:
  void run_only_for(const Marker& marker);
  void run_any();

  bool is_lazy_;
  bool is_polling_ = false;
  std::mt19937_64 random_;
  std::vector<std::shared_ptr<Stream>> busy_streams_;
  Clock host_;
  RaceDetector races_;
};

}  // namespace gradplan::simulator

#pragma once

#include "runtime/cuda/launches.h"
#include "runtime/trace.h"

namespace gradplan::runtime::cuda {

/// Times launches for a trace, with an event on each side. They still overlap as they would without it.
class Timer {
 public:
  Timer(Device& device, Trace& trace);

  void start_step(const plan::Variant& variant, CUstream origin);
  /// Queues a launch between its events.
  void time(const Launches& launches, size_t launch, CUstream stream);
  Trace& trace() const { return trace_; }
  /// Waits for the launches so far, and adds them to the trace.
  void collect();

 private:
  struct Interval {
    CUevent start = nullptr;
    CUevent end = nullptr;
    size_t launch = 0;
    std::string_view way;
  };

  Trace::Clock::time_point time_of(CUevent event) const;

  Device& device_;
  Trace& trace_;
  const plan::Variant* variant_ = nullptr;
  CUevent step_start_;
  Trace::Clock::time_point step_start_time_;
  std::vector<Interval> intervals_;
  size_t pending_ = 0;
};

}  // namespace gradplan::runtime::cuda

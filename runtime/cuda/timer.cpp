#include "runtime/cuda/timer.h"

namespace gradplan::runtime::cuda {
namespace {

constexpr size_t kMaxPending = 8192;

}  // namespace

Timer::Timer(Device& device, Trace& trace)
    : device_(device), trace_(trace), step_start_(device.create_event(CU_EVENT_DEFAULT)) {}

void Timer::start_step(const plan::Variant& variant, CUstream origin) {
  collect();
  variant_ = &variant;
  device_.record(step_start_, origin);
  device_.synchronize(step_start_);
  step_start_time_ = Trace::Clock::now();
}

void Timer::time(const Launches& launches, size_t launch, CUstream stream) {
  if (pending_ == kMaxPending) collect();
  if (pending_ == intervals_.size())
    intervals_.push_back({device_.create_event(CU_EVENT_DEFAULT), device_.create_event(CU_EVENT_DEFAULT)});
  Interval& interval = intervals_[pending_];
  interval.launch = launch;
  device_.record(interval.start, stream);
  launches.queue(launch, stream);
  device_.record(interval.end, stream);
  interval.way = launches.way_taken(launch);
  ++pending_;
}

void Timer::collect() {
  for (const Interval& interval : std::span(intervals_).first(std::exchange(pending_, 0))) {
    device_.synchronize(interval.end);
    trace_.add(*variant_, interval.launch, time_of(interval.start), time_of(interval.end), interval.way);
  }
}

Trace::Clock::time_point Timer::time_of(CUevent event) const {
  const Driver& driver = device_.driver();
  float milliseconds = 0;
  driver.check(driver.event_elapsed_time(&milliseconds, step_start_, event), "time a launch");
  return step_start_time_ + std::chrono::duration_cast<Trace::Clock::duration>(
                                std::chrono::duration<double, std::milli>(milliseconds));
}

}  // namespace gradplan::runtime::cuda

#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace gradplan::runtime {

/// The times of the latest launches. Older ones are dropped, so a long run keeps its warm steps.
class Trace {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Trace(size_t capacity) : events_(capacity) {}

  bool is_on() const { return !events_.empty(); }

  /// Runs `body` as one launch of the variant. Needs is_on(), and allocates nothing.
  template <class Body>
  void time(const plan::Variant& variant, size_t launch, Body body) {
    const Clock::time_point start = Clock::now();
    body();
    add(variant, launch, start, Clock::now());
  }

  void add(const plan::Variant& variant, size_t launch, Clock::time_point start, Clock::time_point end,
           std::string_view way = {}) {
    events_[recorded_++ % events_.size()] = {&variant.launches[launch], launch, start, end, way};
  }

  /// What the tuner has chosen, as JSON.
  void set_tuning(std::string json) { tuning_ = std::move(json); }

  /// Chrome's trace event format, which Perfetto opens. `plan` is the one whose launches were timed.
  std::string to_json(const plan::Plan& plan) const;

 private:
  struct Event {
    const plan::Launch* launch = nullptr;
    size_t index = 0;
    Clock::time_point start;
    Clock::time_point end;
    std::string_view way;  ///< Of a tuned launch. The executor owns the text.
  };

  std::vector<Event> events_;
  std::string tuning_;
  size_t recorded_ = 0;
  Clock::time_point origin_ = Clock::now();
};

}  // namespace gradplan::runtime

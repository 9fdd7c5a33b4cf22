#include "codegen/cuda/streams/assign.h"

#include <algorithm>
#include <tuple>

#include "support/compile_monitor.h"

namespace gradplan::codegen {
namespace {

constexpr int64_t kNoTask = -1;

/// List scheduling, which simulates the step as it goes.
class Assigner {
 public:
  Assigner(std::span<const Task> tasks, int64_t streams, double wait_time)
      : tasks_(tasks),
        timing_(tasks),
        wait_time_(wait_time),
        computing_streams_(streams),
        streams_(streams, {0, Clock(streams, kNoTask)}) {
    for (const auto kind : {&Task::is_collective, &Task::copies_in, &Task::copies_out}) {
      if (computing_streams_ > 1 && std::ranges::any_of(tasks, kind)) --computing_streams_;
      own_streams_.emplace_back(kind, std::min(computing_streams_, streams - 1));
    }
  }

  std::vector<Assignment> run() && {
    for (int64_t task = 0; task < std::ssize(tasks_); ++task) {
      stop_if_cancelled();
      place(task, choose_stream(task));
    }
    return std::move(assignments_);
  }

 private:
  /// For each stream, its latest task that is known to have ended.
  using Clock = std::vector<int64_t>;

  struct Stream {
    double free_at = 0;
    Clock clock;
  };

  int64_t choose_stream(int64_t task) const {
    for (const auto& [kind, stream] : own_streams_) {
      if (tasks_[task].*kind) return stream;
    }
    const auto next_critical = std::ranges::lower_bound(timing_.critical_path, task);
    const bool ends_path = next_critical == timing_.critical_path.end();
    if (computing_streams_ == 1 || (!ends_path && *next_critical == task)) return 0;

    const auto cost = [&](int64_t stream) {
      return std::tuple(start_on(stream, task), waits_on(stream, task).size());
    };
    int64_t best = 1;
    for (int64_t stream = 2; stream < computing_streams_; ++stream) {
      if (cost(stream) < cost(best)) best = stream;
    }
    // Stream 0 would delay the critical path, so take it only if the best side stream would delay the step
    // more.
    const double path_resumes = ends_path ? timing_.total : timing_.latest[*next_critical];
    const double latest_on_main = std::min(timing_.latest[task], path_resumes - tasks_[task].time);
    return start_on(0, task) - latest_on_main <= start_on(best, task) - timing_.latest[task] ? 0 : best;
  }

  double start_on(int64_t stream, int64_t task) const {
    double start = streams_[stream].free_at;
    for (const int64_t before : tasks_[task].after)
      start = std::max(start, ends_[before] + (assignments_[before].stream == stream ? 0 : wait_time_));
    return start;
  }

  /// The tasks to wait for, less those that the stream's earlier tasks or another wait already follow.
  std::vector<int64_t> waits_on(int64_t stream, int64_t task) const {
    Clock known = streams_[stream].clock;
    std::vector<int64_t> after = tasks_[task].after;
    std::ranges::sort(after, std::greater<>());  // Only a later task can imply an earlier one.
    std::vector<int64_t> waits;
    for (const int64_t before : after) {
      if (known[assignments_[before].stream] >= before) continue;
      waits.insert(waits.begin(), before);
      learn(known, before);
    }
    return waits;
  }

  void learn(Clock& clock, int64_t ended) const {
    std::ranges::transform(clock, clocks_[ended], clock.begin(), std::ranges::max);
  }

  void place(int64_t task, int64_t stream) {
    std::vector<int64_t> waits = waits_on(stream, task);
    Stream& chosen = streams_[stream];
    chosen.free_at = start_on(stream, task) + tasks_[task].time;
    for (const int64_t awaited : waits) learn(chosen.clock, awaited);
    chosen.clock[stream] = task;
    ends_.push_back(chosen.free_at);
    clocks_.push_back(chosen.clock);
    assignments_.push_back({stream, std::move(waits)});
  }

  std::span<const Task> tasks_;
  Timing timing_;
  double wait_time_;
  int64_t computing_streams_;
  std::vector<Stream> streams_;
  std::vector<std::pair<bool Task::*, int64_t>> own_streams_;  ///< For each kind of transfer.
  // For each task so far.
  std::vector<Assignment> assignments_;
  std::vector<double> ends_;
  std::vector<Clock> clocks_;
};

}  // namespace

std::vector<Assignment> assign_streams(std::span<const Task> tasks, int64_t streams, double wait_time) {
  return Assigner(tasks, streams, wait_time).run();
}

}  // namespace gradplan::codegen

#include "codegen/cuda/streams/lifetime_slack.h"

#include <algorithm>
#include <numeric>

#include "support/compile_monitor.h"

namespace gradplan::codegen {
namespace {

/// How much longer a launch may take beside another than alone.
constexpr double kSlowdown = 2;

}  // namespace

std::vector<Span> overlap_spans(std::span<const Task> tasks) {
  const Timing timing(tasks);
  const std::vector<int64_t>& path = timing.critical_path;
  const auto start_of = [&](int64_t task) { return timing.earliest[task]; };
  const auto end_of = [&](int64_t task) { return timing.earliest[task] + tasks[task].time; };

  std::vector<Span> spans;
  std::vector<double> ends;
  for (int64_t task = 0; task < std::ssize(tasks); ++task) {
    Span& span = spans.emplace_back(Span{task, task + 1});
    const auto next = std::ranges::lower_bound(path, task);
    if (next != path.end() && *next == task) {
      ends.push_back(end_of(task));
      continue;
    }
    // It starts where it is listed, which is best for memory, unless that would hold something up.
    double start = std::min(next == path.end() ? timing.total : start_of(*next), timing.latest[task]);
    for (const int64_t before : tasks[task].after) start = std::max(start, ends[before]);
    ends.push_back(start + tasks[task].time);
    const double end = std::min(start + kSlowdown * tasks[task].time, timing.latest[task] + tasks[task].time);

    const auto first = std::ranges::upper_bound(path, start, {}, end_of);
    const auto last = std::ranges::lower_bound(path, end, {}, start_of);
    if (first < last) span = {std::min(task, *first), std::max(task, *(last - 1)) + 1};
  }
  return spans;
}

std::vector<passes::Lifetime> stretch(std::vector<passes::Lifetime> lifetimes, std::span<const Span> wanted,
                                      int64_t max_live_bytes) {
  int64_t times = 0;
  for (size_t i = 0; i < lifetimes.size(); ++i) times = std::max({times, lifetimes[i].end, wanted[i].end});
  std::vector<int64_t> live(times + 1);
  for (const passes::Lifetime& life : lifetimes) {
    live[life.begin] += life.bytes;
    live[life.end] -= life.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());

  std::vector<size_t> order(lifetimes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return lifetimes[i].bytes; });
  for (const size_t i : order) {
    stop_if_cancelled();
    passes::Lifetime& life = lifetimes[i];
    const auto claim = [&](int64_t time) {
      const bool fits = life.bytes > 0 && life.bytes <= max_live_bytes - live[time];
      if (fits) live[time] += life.bytes;
      return fits;
    };
    while (life.end < wanted[i].end && claim(life.end)) ++life.end;
    while (life.begin > wanted[i].begin && claim(life.begin - 1)) --life.begin;
  }
  return lifetimes;
}

}  // namespace gradplan::codegen

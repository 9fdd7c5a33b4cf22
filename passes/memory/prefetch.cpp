#include "passes/memory/prefetch.h"

#include <algorithm>
#include <numeric>

namespace gradplan::passes {
namespace {

// A fetch may have to wait for others, so it starts this many times its own time ahead.
constexpr double kLead = 3;
// What has been fetched ahead may raise the peak by one part in this many.
constexpr int64_t kPeakShare = 16;

}  // namespace

Ids order_with_prefetches(const TaskGraph& graph, const Timeline& timeline, bool keeps_peak) {
  const std::vector<Timeline::Run>& runs = timeline.runs;
  Ids first_makers(graph.bytes.size(), -1);
  for (const Timeline::Copy& copy : timeline.copies) {
    if (copy.is_parked) first_makers[copy.tensor] = copy.made;
  }
  // Each run comes after the one whose number this gives, and after the earlier runs that have the same.
  Ids places(runs.size());
  std::iota(places.begin(), places.end(), 0);
  Ids order = places;
  std::vector<int64_t> fetched_ahead(runs.size());
  const int64_t limit = timeline.peak_bytes + (keeps_peak ? 0 : timeline.peak_bytes / kPeakShare);
  for (auto index = static_cast<int32_t>(runs.size()) - 1; index > 0; --index) {
    const Task& task = graph.tasks[runs[index].task];
    if (!runs[index].is_needed || !task.is_on_demand) continue;
    int32_t& place = places[index];
    const int64_t bytes = graph.bytes[task.outputs[0]];
    const int32_t earliest = std::max(first_makers[task.outputs[0]], 0);
    for (double left = kLead * task.transfer_time; left > 0 && place > earliest; --place) {
      const Timeline::Run& passed = runs[place];
      if (!passed.is_needed || graph.tasks[passed.task].is_on_demand) continue;
      if (graph.tasks[passed.task].is_pause ||
          timeline.turn_bytes[passed.turn] + fetched_ahead[place] + bytes > limit)
        break;
      fetched_ahead[place] += bytes;
      left -= graph.tasks[passed.task].modes[0].time;
    }
    for (const int32_t input : timeline.inputs_of(runs[index])) {
      int32_t& earlier = places[timeline.copies[input].made];
      earlier = std::min(earlier, place);
    }
  }
  std::erase_if(order, [&](int32_t index) { return !runs[index].is_needed; });
  std::ranges::stable_sort(order, {}, [&](int32_t index) { return places[index]; });
  return order;
}

}  // namespace gradplan::passes

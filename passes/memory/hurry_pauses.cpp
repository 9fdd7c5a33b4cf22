#include "passes/memory/hurry_pauses.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "passes/memory/timeline.h"
#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

constexpr size_t kMaxTrials = 8;
// What the peak may grow by, for the collectives to wait.
constexpr int64_t kPeakShare = 64;
constexpr int64_t kNegligibleBytes = 64 << 10;

struct Footprint {
  int64_t peak_bytes = 0;
  double summed_bytes = 0;  ///< Over the turns. It breaks ties.

  auto operator<=>(const Footprint&) const = default;
};

/// Consecutive tasks that no pause needs, such as a backward pass.
struct Detour {
  size_t first_turn = 0;
  double time = 0;
};

class Hurrier {
 public:
  Hurrier(TaskGraph& graph, int32_t last_pause, const std::vector<bool>& is_needed)
      : graph_(graph),
        last_pause_(last_pause),
        is_needed_(is_needed),
        first_order_(order_tasks(graph)),
        best_(measure()) {}

  void delay_detours() {
    const Ids order(first_order_.begin(), std::ranges::find(first_order_, last_pause_));
    Ids chosen;
    for (const Detour& detour : longest_detours(order)) {
      Ids delayed = unneeded(std::span(order).subspan(detour.first_turn));
      const Footprint footprint = measure_with(delayed);
      if (footprint > best_) continue;
      best_ = footprint;
      chosen = std::move(delayed);
    }
    delay(chosen);
  }

  /// They keep their order, which is then that of a replica with no pause.
  void delay_collectives(const Ids& collectives) {
    Ids delayed = unneeded(first_order_);
    std::erase_if(delayed, [&](int32_t task) { return !std::ranges::binary_search(collectives, task); });
    if (delayed.empty()) return;
    int32_t previous = last_pause_;
    for (const int32_t task : delayed) graph_.tasks[task].follows.push_back(std::exchange(previous, task));
    if (measure().peak_bytes > best_.peak_bytes + std::max(best_.peak_bytes / kPeakShare, kNegligibleBytes))
      undo(delayed);
  }

 private:
  std::vector<Detour> longest_detours(const Ids& order) const {
    std::vector<Detour> detours;
    for (size_t turn = 1; turn < order.size(); ++turn) {
      if (is_needed_[order[turn]]) continue;
      if (is_needed_[order[turn - 1]]) detours.push_back({turn});
      detours.back().time += graph_.tasks[order[turn]].modes[0].time;
    }
    std::ranges::stable_sort(detours, std::greater<>(), &Detour::time);
    detours.resize(std::min(detours.size(), kMaxTrials));
    return detours;
  }

  Ids unneeded(std::span<const int32_t> tasks) const {
    Ids found;
    std::ranges::copy_if(tasks, std::back_inserter(found), [&](int32_t task) { return !is_needed_[task]; });
    return found;
  }

  void delay(const Ids& tasks) {
    for (const int32_t task : tasks) graph_.tasks[task].follows.push_back(last_pause_);
  }

  void undo(const Ids& delayed) {
    for (const int32_t task : delayed) graph_.tasks[task].follows.pop_back();
  }

  Footprint measure_with(const Ids& delayed) {
    stop_if_cancelled();
    delay(delayed);
    const Footprint footprint = measure();
    undo(delayed);
    return footprint;
  }

  Footprint measure() const {
    const Ids order = order_tasks(graph_);
    Timeline timeline(graph_, order);
    timeline.play({std::vector<Ids>(graph_.bytes.size()), Ids(graph_.tasks.size())});
    return {timeline.peak_bytes,
            std::accumulate(timeline.turn_bytes.begin(), timeline.turn_bytes.end(), 0.0)};
  }

  TaskGraph& graph_;
  int32_t last_pause_;
  const std::vector<bool>& is_needed_;
  Ids first_order_;  ///< With nothing delayed.
  Footprint best_;
};

}  // namespace

void hurry_pauses(TaskGraph& graph, int32_t last_pause, const std::vector<bool>& is_needed,
                  const Ids& collectives) {
  Hurrier hurrier(graph, last_pause, is_needed);
  hurrier.delay_detours();
  hurrier.delay_collectives(collectives);
}

}  // namespace gradplan::passes

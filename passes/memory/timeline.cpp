#include "passes/memory/timeline.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "passes/cost.h"

namespace gradplan::passes {
namespace {

constexpr size_t kMaxRunsPerTask = 16;
// A tensor on demand may lie idle for one part of the turns in this many, and for a few at least.
constexpr int32_t kIdleShare = 32;
constexpr int32_t kMinIdleTurns = 4;

/// `all` must have the capacity, so that earlier spans stay valid.
template <class T>
std::span<const T> append(std::vector<T>& all, const std::vector<T>& list) {
  all.insert(all.end(), list.begin(), list.end());
  return std::span(all).last(list.size());
}

int32_t next_drop(const Ids& drops, int32_t turn) {
  int32_t next = std::numeric_limits<int32_t>::max();
  for (const int32_t drop : drops) next = drop >= turn ? std::min(next, drop) : next;
  return next;
}

}  // namespace

Timeline::Timeline(const TaskGraph& graph, const Ids& order)
    : graph_(graph), order_(order), makers_(graph.bytes.size()) {
  size_t tensors = 0;
  size_t overwrites = 0;
  size_t modes = 0;
  for (const Task& task : graph.tasks) {
    tensors += task.inputs.size() + task.outputs.size();
    overwrites += task.overwrites.size();
    modes += task.modes.size();
  }
  tensor_lists_.reserve(tensors);
  overwrite_lists_.reserve(overwrites);
  mode_lists_.reserve(modes);
  const int32_t idle_turns = std::max(static_cast<int32_t>(order.size()) / kIdleShare, kMinIdleTurns);
  for (const Task& task : graph.tasks) {
    const auto id = static_cast<int32_t>(tasks_.size());
    for (const int32_t output : task.outputs) {
      if (graph.unparkers.empty() || graph.unparkers[output] != id) makers_[output] = id;
    }
    tasks_.push_back({append(tensor_lists_, task.inputs), append(tensor_lists_, task.outputs),
                      append(overwrite_lists_, task.overwrites), append(mode_lists_, task.modes).data(),
                      task.is_repeatable, task.transfer_time,
                      task.is_on_demand && !task.lasts ? idle_turns : 0});
  }
}

void Timeline::play(const Choices& choices) {
  runs.clear();
  copies.clear();
  uses.clear();
  latest_.assign(graph_.bytes.size(), {});
  for (int32_t turn = 0; turn < std::ssize(order_); ++turn) {
    run_in_turn(order_[turn], turn, choices);
    if (runs.size() > kMaxRunsPerTask * tasks_.size()) {
      time = std::numeric_limits<double>::infinity();
      return;
    }
  }
  measure(choices);
}

void Timeline::run_in_turn(int32_t task, int32_t turn, const Choices& choices) {
  const auto is_parked = [&](int32_t tensor) { return !choices.parks.empty() && choices.parks[tensor] > 0; };
  while (true) {
    const FlatTask& next = tasks_[task];
    const size_t first_input = uses.size();
    for (const int32_t input : next.inputs) {
      Latest& latest = latest_[input];
      if (latest.kept_until < turn) break;
      if (latest.idle_turns > 0) latest.kept_until = std::min(latest.dropped_after, turn + latest.idle_turns);
      uses.push_back(latest.copy);
    }
    if (const size_t at_hand = uses.size() - first_input; at_hand < next.inputs.size()) {
      uses.resize(first_input);
      const int32_t missing = next.inputs[at_hand];
      const bool is_on_host = latest_[missing].copy >= 0 && is_parked(missing);
      pending_.push_back(std::exchange(task, is_on_host ? graph_.unparkers[missing] : makers_[missing]));
      continue;
    }
    const auto run = static_cast<int32_t>(runs.size());
    runs.emplace_back() = {task, turn, static_cast<int32_t>(first_input),
                           static_cast<int32_t>(copies.size())};
    for (const int32_t output : next.outputs) {
      const bool parks = latest_[output].copy < 0 && is_parked(output);
      if (latest_[output].kept_until < turn) {
        const int32_t drop = next_drop(choices.drops[output], turn);
        latest_[output] = {static_cast<int32_t>(copies.size()), drop, drop, next.idle_turns};
      }
      copies.emplace_back() = {output, run, -1, parks};
    }
    if (pending_.empty()) return;
    task = pending_.back();
    pending_.pop_back();
  }
}

/// Goes backwards, so the first use of a copy that it meets is the last.
void Timeline::measure(const Choices& choices) {
  turn_bytes.assign(order_.size(), 0);
  int64_t peak = 0;
  int64_t alive = 0;
  transfer_time = 0;
  for (auto index = static_cast<int32_t>(runs.size()) - 1; index >= 0; --index) {
    Run& run = runs[index];
    const FlatTask& task = tasks_[run.task];
    int64_t made = 0;
    bool is_needed = !task.is_repeatable;
    for (const Copy& copy : std::span(copies).subspan(run.first_output, task.outputs.size())) {
      if (copy.is_parked) transfer_time += tasks_[graph_.unparkers[copy.tensor]].transfer_time;
      is_needed |= copy.is_parked;
      if (copy.last_use < 0) continue;
      made += graph_.bytes[copy.tensor];
      is_needed = true;
    }
    run.is_needed = is_needed;
    if (!is_needed) continue;
    transfer_time += task.transfer_time;
    const std::span<const int32_t> inputs = inputs_of(run);
    for (const int32_t input : inputs) {
      if (copies[input].last_use >= 0) continue;
      copies[input].last_use = index;
      alive += graph_.bytes[copies[input].tensor];
    }
    int64_t during = alive + task.modes[choices.modes[run.task]].workspace_bytes;
    int32_t placed = -1;
    for (const auto& [input, output] : task.overwrites) {
      if (output == placed || copies[inputs[input]].last_use != index ||
          copies[run.first_output + output].last_use < 0)
        continue;
      during -= graph_.bytes[task.inputs[input]];
      placed = output;
    }
    alive -= made;
    turn_bytes[run.turn] = std::max(turn_bytes[run.turn], during);
    if (during < peak) continue;
    peak = during;
    peak_run = index;
  }
  peak_bytes = peak;
  double total = 0;
  for (const Run& run : runs)
    total += run.is_needed ? tasks_[run.task].modes[choices.modes[run.task]].time : 0;
  time = overlapped_time(total, transfer_time, graph_.exposed_share);
}

}  // namespace gradplan::passes

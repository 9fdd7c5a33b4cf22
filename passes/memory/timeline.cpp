#include "passes/memory/timeline.h"

#include <algorithm>
#include <limits>
#include <ranges>

namespace gradplan::passes {
namespace {

constexpr size_t kMaxRunsPerTask = 16;

}  // namespace

Timeline::Timeline(const TaskGraph& graph, const Ids& order)
    : graph_(graph), order_(order), makers_(graph.bytes.size()) {
  for (int32_t task = 0; task < std::ssize(graph.tasks); ++task) {
    for (const int32_t output : graph.tasks[task].outputs) makers_[output] = task;
  }
}

void Timeline::play(const Choices& choices) {
  runs.clear();
  copies.clear();
  uses.clear();
  latest_.assign(graph_.bytes.size(), -1);
  for (int32_t turn = 0; turn < std::ssize(order_); ++turn) {
    run_in_turn(order_[turn], turn, choices);
    if (runs.size() > kMaxRunsPerTask * order_.size()) {
      time = std::numeric_limits<double>::infinity();
      return;
    }
  }
  find_needed_runs();
  measure(choices);
}

bool Timeline::is_at_hand(int32_t tensor, int32_t turn, const Choices& choices) const {
  if (latest_[tensor] < 0) return false;
  const int32_t made = runs[copies[latest_[tensor]].made].turn;
  return std::ranges::none_of(choices.drops[tensor],
                              [&](int32_t drop) { return made <= drop && drop < turn; });
}

void Timeline::run_in_turn(int32_t task, int32_t turn, const Choices& choices) {
  for (pending_.assign(1, task); !pending_.empty();) {
    const Task& next = graph_.tasks[pending_.back()];
    const auto missing =
        std::ranges::find_if(next.inputs, [&](int32_t input) { return !is_at_hand(input, turn, choices); });
    if (missing != next.inputs.end()) {
      pending_.push_back(makers_[*missing]);
      continue;
    }
    runs.push_back(
        {pending_.back(), turn, static_cast<int32_t>(uses.size()), static_cast<int32_t>(copies.size())});
    pending_.pop_back();
    for (const int32_t input : next.inputs) uses.push_back(latest_[input]);
    for (const int32_t output : next.outputs) {
      if (!is_at_hand(output, turn, choices)) latest_[output] = static_cast<int32_t>(copies.size());
      copies.push_back({output, static_cast<int32_t>(runs.size()) - 1});
    }
  }
}

void Timeline::find_needed_runs() {
  for (auto index = static_cast<int32_t>(runs.size()) - 1; index >= 0; --index) {
    Run& run = runs[index];
    const Task& task = graph_.tasks[run.task];
    run.is_needed = !task.is_repeatable ||
                    std::ranges::any_of(std::span(copies).subspan(run.first_output, task.outputs.size()),
                                        [](const Copy& copy) { return copy.last_use >= 0; });
    if (!run.is_needed) continue;
    for (const int32_t input : inputs_of(run))
      copies[input].last_use = std::max(copies[input].last_use, index);
  }
}

void Timeline::measure(const Choices& choices) {
  turn_bytes.assign(order_.size(), 0);
  peak_bytes = 0;
  peak_run = 0;
  time = 0;
  int64_t alive = 0;
  for (int32_t index = 0; index < std::ssize(runs); ++index) {
    const Run& run = runs[index];
    if (!run.is_needed) continue;
    const Task& task = graph_.tasks[run.task];
    const Task::Mode& mode = task.modes[choices.modes[run.task]];
    const std::span<const int32_t> inputs = inputs_of(run);
    for (const Copy& copy : std::span(copies).subspan(run.first_output, task.outputs.size()))
      alive += copy.last_use >= 0 ? graph_.bytes[copy.tensor] : 0;
    int64_t during = alive + mode.workspace_bytes;
    int32_t placed = -1;
    for (const auto& [input, output] : task.overwrites) {
      if (output == placed || copies[inputs[input]].last_use != index ||
          copies[run.first_output + output].last_use < 0)
        continue;
      during -= graph_.bytes[task.inputs[input]];
      placed = output;
    }
    for (const int32_t input : inputs)
      alive -= copies[input].last_use == index ? graph_.bytes[copies[input].tensor] : 0;
    time += mode.time;
    turn_bytes[run.turn] = std::max(turn_bytes[run.turn], during);
    if (during > peak_bytes) {
      peak_bytes = during;
      peak_run = index;
    }
  }
}

}  // namespace gradplan::passes

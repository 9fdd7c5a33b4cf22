#pragma once

#include <span>

#include "passes/memory/task_graph.h"

namespace gradplan::passes {

/// What is recomputed, and how each task runs.
struct Choices {
  /// For each tensor, the turns after which it is not kept. A *turn* is a position in the order of the tasks.
  std::vector<Ids> drops;
  Ids modes;  ///< For each task.
  Ids parks;  ///< For each tensor, how many choices park it. It may be empty.
};

/// What follows from some choices. In its turn a task first makes again each input that has been dropped, by
/// repeating the task that made it, and so on back. A tensor lives until its last use, by a repeat too. A
/// task whose results are all dropped before their first use does not run in its own turn. A parked tensor is
/// copied back in place of being made again.
class Timeline {
 public:
  struct Run {
    int32_t task = 0;
    int32_t turn = 0;
    int32_t first_input = 0;   ///< In `uses`.
    int32_t first_output = 0;  ///< In `copies`.
    bool is_needed = false;
  };

  /// A tensor as one run makes it.
  struct Copy {
    int32_t tensor = 0;
    int32_t made = 0;
    int32_t last_use = -1;  ///< A run.
    bool is_parked = false;
  };

  Timeline(const TaskGraph& graph, const Ids& order);
  Timeline(Timeline&&) = default;

  /// Fills in everything below. Gives up, with an infinite time, if the tasks run too many times over.
  void play(const Choices& choices);

  std::span<const int32_t> inputs_of(const Run& run) const {
    return std::span(uses).subspan(run.first_input, tasks_[run.task].inputs.size());
  }
  int32_t maker_of(int32_t tensor) const { return makers_[tensor]; }

  std::vector<Run> runs;
  std::vector<Copy> copies;
  Ids uses;                         ///< Copies.
  std::vector<int64_t> turn_bytes;  ///< The most that is alive in each turn.
  int64_t peak_bytes = 0;
  int32_t peak_run = 0;
  double time = 0;
  double transfer_time = 0;  ///< Of all transfers, one after another.

 private:
  /// A task with its lists in shared arrays, since each search plays the graph thousands of times.
  struct FlatTask {
    std::span<const int32_t> inputs;
    std::span<const int32_t> outputs;
    std::span<const std::pair<int32_t, int32_t>> overwrites;
    const Task::Mode* modes = nullptr;
    bool is_repeatable = true;
    double transfer_time = 0;
    int32_t idle_turns = 0;  ///< If not 0, its output is dropped after so many turns with no use.
  };

  /// A tensor's latest copy, and the last turn for which that is kept.
  struct Latest {
    int32_t copy = -1;
    int32_t kept_until = -1;
    int32_t dropped_after = -1;  ///< A use makes it last no longer than this.
    int32_t idle_turns = 0;
  };

  void run_in_turn(int32_t task, int32_t turn, const Choices& choices);
  void measure(const Choices& choices);

  const TaskGraph& graph_;
  const Ids& order_;
  Ids tensor_lists_;
  std::vector<std::pair<int32_t, int32_t>> overwrite_lists_;
  std::vector<Task::Mode> mode_lists_;
  std::vector<FlatTask> tasks_;
  Ids makers_;
  std::vector<Latest> latest_;
  Ids pending_;
};

}  // namespace gradplan::passes

#pragma once

#include <cstdint>
#include <utility>
#include <vector>

/// A block of fused IR as plain data, for the algorithms that order it and recompute parts of it.
namespace gradplan::passes {

using Ids = std::vector<int32_t>;

/// Reads some tensors and makes others. Each tensor is made by one task.
struct Task {
  /// A way to run the task. A loop has several, since its body can recompute too.
  struct Mode {
    int64_t workspace_bytes = 0;
    double time = 0;
  };

  Ids inputs;  ///< Each once.
  Ids outputs;
  /// From the fastest to the smallest.
  std::vector<Mode> modes{{}};
  /// The positions of an input, and of an output that can take its place if this is its last use. By output.
  std::vector<std::pair<int32_t, int32_t>> overwrites;
  /// Tasks that must come first, although it takes nothing from them. They may be later in the list.
  Ids follows;
  bool is_repeatable = true;
  bool keeps_place = false;  ///< It must not move to an earlier one.
};

struct TaskGraph {
  std::vector<int64_t> bytes;  ///< Of each tensor. Zero for one that takes no room in the arena.
  std::vector<Task> tasks;     ///< Each after those that make its inputs.
};

/// The tasks in their own order, except that each one that frees as much as it takes runs as soon as it can.
/// So a parameter is updated as soon as its gradient is complete. A task that follows a later one runs right
/// after it.
Ids order_tasks(const TaskGraph& graph);

}  // namespace gradplan::passes

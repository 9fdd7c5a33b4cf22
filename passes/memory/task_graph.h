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
  Ids is_unique_until;       ///< Tasks that must have run before it may be repeated.
  bool keeps_place = false;  ///< It must not move to an earlier one.
  bool is_pause = false;
  double transfer_time = 0;  ///< Of a collective or a copy, which other tasks can overlap.
  /// It has no turn, but runs whenever its one output is needed. That is dropped once it has lain idle a
  /// while.
  bool is_on_demand = false;
  bool lasts = false;        ///< Its output is too small to be worth dropping for that.
  bool writes_back = false;  ///< It copies its input to state on the host.
};

struct TaskGraph {
  std::vector<int64_t> bytes;  ///< Of each tensor. Zero for one that takes no room in the arena.
  std::vector<Task> tasks;     ///< Each after those that make its inputs.
  double exposed_share = 1;    ///< As in TargetTraits.
  /// A tensor can be *parked*: copied to the host when it is made. For each that can, the task on demand that
  /// copies it back, and else -1. Those are the last tasks. It is empty if none can.
  Ids unparkers;
  int64_t max_parked_bytes = 0;
};

/// The tasks in their own order, except that each one that frees as much as it takes runs as soon as it can.
/// So a parameter is updated as soon as its gradient is complete. A task that follows a later one runs right
/// after it. Tasks on demand are left out, and the others have the order that they would with all state at
/// hand.
Ids order_tasks(const TaskGraph& graph);

}  // namespace gradplan::passes

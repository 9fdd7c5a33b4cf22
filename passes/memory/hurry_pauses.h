#pragma once

#include "passes/memory/task_graph.h"

namespace gradplan::passes {

/// Makes work that no pause needs follow the last pause, where that saves memory: updates wait for that
/// pause, and gradients pile up until they run. It does the same with `collectives`, which ascend, if that
/// costs next to nothing, so that a replica can reach its pauses alone. `is_needed` tells for each task
/// whether a pause needs it.
void hurry_pauses(TaskGraph& graph, int32_t last_pause, const std::vector<bool>& is_needed,
                  const Ids& collectives);

}  // namespace gradplan::passes

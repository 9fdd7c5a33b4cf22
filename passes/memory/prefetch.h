#pragma once

#include "passes/memory/timeline.h"

namespace gradplan::passes {

/// The runs of a timeline that are needed, in an order in which each fetch starts early enough for other work
/// to hide it, as far as that leaves the peak nearly where it is, or if `keeps_peak` exactly.
Ids order_with_prefetches(const TaskGraph& graph, const Timeline& timeline, bool keeps_peak);

}  // namespace gradplan::passes

#pragma once

#include "passes/memory/packing_problem.h"

namespace gradplan::passes {

/// Orders of all the buffers, each good for place_in_order() on some kinds of problem.
std::vector<std::vector<size_t>> greedy_orders(const PackingProblem& problem);

/// The problem's first buffers go at the `given` offsets. Each other one, in turn, goes in the smallest gap
/// that holds it, or else on top. Adds its steps to `work`.
Packing place_in_order(const PackingProblem& problem, std::span<const size_t> order,
                       std::span<const int64_t> given, int64_t& work);

}  // namespace gradplan::passes

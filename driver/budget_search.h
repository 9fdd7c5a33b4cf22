#pragma once

#include "codegen/target.h"
#include "passes/settings.h"

namespace gradplan::driver {

/// The plan of fused IR with no code and no overlap, which is quick to make and tells the least memory that
/// it needs.
plan::Plan plan_without_code(const ir::Module& module, const codegen::Target& target,
                             const passes::Settings& settings);

/// Runs the pipeline so that each function gets the fastest form found with which the whole plan fits the
/// memory budget. That is judged on scheduled kernels and a packed arena, and not on an estimate.
///
/// Throws BudgetError if the smallest form of every function is too much. That does not depend on the budget,
/// so the error's minimum compiles, and nothing smaller does.
ir::Module fit_budget(const ir::Module& module, const codegen::Target& target,
                      const passes::Settings& settings);

}  // namespace gradplan::driver

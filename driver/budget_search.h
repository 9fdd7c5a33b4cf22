#pragma once

#include "codegen/target.h"
#include "passes/settings.h"

namespace gradplan::driver {

/// The plan of fused IR with no code and no overlap, which is quick to make and tells the least memory that
/// it needs.
plan::Plan plan_without_code(const ir::Module& module, const codegen::Target& target,
                             const passes::Settings& settings);

/// What the search finds with the state where the options put it. Times are by the model of passes/cost.h.
struct Fit {
  /// The fastest form of each function with which the plan fits the budget, or else the smallest. It has only
  /// its state if the search ended early.
  ir::Module module;
  int64_t peak_bytes = 0;   ///< If the search ended early, it is only known to be at least this.
  int64_t least_bytes = 0;  ///< The smallest peak that the search has seen.
  double time = 0;
  double free_time = 0;  ///< With no budget.
  size_t efforts = 0;    ///< How many degrees of chunking it has tried.
};

/// Where a search is of no use.
struct SearchLimits {
  int64_t state_bytes = INT64_MAX;  ///< It ends early if the state on the device takes more,
  double free_time = HUGE_VAL;      ///< or if the step takes longer with no budget.
  size_t efforts = SIZE_MAX;
};

/// Runs the pipeline, and searches among chunking, recomputing and parking values on the host. What fits is
/// judged on scheduled kernels and a packed arena, and not on an estimate. The smallest form does not depend
/// on the budget.
Fit search_forms(const ir::Module& module, const codegen::Target& target, const passes::Settings& settings,
                 const SearchLimits& limits);

}  // namespace gradplan::driver

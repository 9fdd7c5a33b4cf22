#pragma once

#include "codegen/target.h"
#include "passes/settings.h"

namespace gradplan::driver {

/// Runs the pipeline so that the plan is the fastest found that fits the memory budget and the host budget.
/// State is sharded, and then moved to the host, only as far as nothing else fits or all else is clearly
/// slower.
///
/// Throws BudgetError if nothing fits. Its minimum does not depend on the budget, so that compiles, and
/// nothing smaller does.
ir::Module fit_budget(const ir::Module& module, const codegen::Target& target,
                      const passes::Settings& settings);

}  // namespace gradplan::driver

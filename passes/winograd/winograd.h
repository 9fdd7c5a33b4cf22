#pragma once

#include "ir/ir.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// Turns 2-D convolutions and their gradients into small transforms around one batched product, where the
/// `winograd` attribute permits it and the target's cost model says that this is faster. A stride's phases
/// count as further channels. A tile's results share their rounding errors and any NaN. Needs lowered IR.
/// Weights are transformed once, outside any loop that captures them.
void use_winograd(ir::Function& function, const Settings& settings);

}  // namespace gradplan::passes

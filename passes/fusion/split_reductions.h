#pragma once

#include "ir/ir.h"
#include "passes/target_traits.h"

namespace gradplan::passes {

/// Turns each reduction that is too long for one tile, or has too few results to run in parallel, into
/// partial results and their reduction. The tree depends on shapes alone. Splitting off a whole axis is
/// preferred, as the partial results can then be taken in the tiles that produce the operand. Long sorts
/// are split too. Needs layouts.
void split_reductions(ir::Function& function, const TargetTraits& traits);

}  // namespace gradplan::passes

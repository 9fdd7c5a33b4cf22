#pragma once

#include <optional>

#include "ir/ir.h"
#include "passes/target_traits.h"

namespace gradplan::passes {

/// The results of a `moments` over a batch, from just enough parts to fill the target. Then one kernel reads
/// the operand and a second combines the parts. Nothing if one part for each example already fills it.
std::optional<ir::Values> moments_in_more_parts(const ir::Op& moments, const TargetTraits& traits);

}  // namespace gradplan::passes

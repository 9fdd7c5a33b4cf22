#pragma once

#include <optional>

#include "ir/ir.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// The results of a `moments` over a batch that a bf16 product gave, from plain sums, which the kernel that
/// makes the batch can take. Nothing for a finer type, in which they would cancel.
std::optional<ir::Values> moments_in_one_pass(const ir::Op& moments, const Settings& settings);

/// The results of a `moments` over a batch, from just enough parts to fill the target. Then one kernel reads
/// the operand and a second combines the parts. Nothing if one part for each example already fills it.
std::optional<ir::Values> moments_in_more_parts(const ir::Op& moments, const TargetTraits& traits);

}  // namespace gradplan::passes

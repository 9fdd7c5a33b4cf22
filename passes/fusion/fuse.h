#pragma once

#include "ir/ir.h"
#include "passes/target_traits.h"

namespace gradplan::passes {

/// Leaves only `input`, `read`, `tensor`, effects, collectives, `scan` and `fused` ops. Each `fused` region
/// computes one stored value from other stored values; cheap ops are copied into every region that uses them.
/// A contraction, or a reduction too long to write out, is the last op of its region. Each output, write,
/// status and carried value has a value of its own, in row-major layout. Needs lowered IR.
void fuse(ir::Function& function, const TargetTraits& traits);

}  // namespace gradplan::passes

#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// Turns each long run of repeated ops, such as a Python loop leaves, back into a `scan`, so that later
/// passes take no longer for more trips. Trips may differ in their constants and in where their slices start.
/// Values and gradients do not change. Layers with weights of their own are not a loop, and stay as they are.
void roll_loops(ir::Function& function);

}  // namespace gradplan::passes

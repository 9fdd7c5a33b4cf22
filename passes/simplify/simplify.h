#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// Folds constants, merges equal ops, applies algebraic rules and removes what is dead. Elementwise rules
/// keep every result exactly, NaN and infinity included. Rules for linear maps may change rounding, and which
/// elements are non-finite once an operand is. Needs every `grad` expanded and no fused region.
void simplify(ir::Function& function);

}  // namespace gradplan::passes

#pragma once

#include "ir/ir.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// Leaves bf16 and f16 as ways to store values, and does all arithmetic in f32. A narrow value is rounded
/// where a `convert` makes or reads it, where a product reads it, and in slots, which keep their types. On a
/// target with tensor cores, f32 products read bf16 copies too if the settings allow. Their large results are
/// then stored as bf16, and so is all else that autocast would keep so.
void mix_precision(ir::Function& function, const Settings& settings);

/// Whether the op is a contraction or a part of attention.
bool is_product(const ir::Op& op);

/// The operands that a product multiplies as matrices.
ir::Values factors_of(const ir::Op& product);

/// The narrow value that `x` is converted from, or else `x`.
ir::Value unwidened(ir::Value x);

}  // namespace gradplan::passes

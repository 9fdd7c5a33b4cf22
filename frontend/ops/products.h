#pragma once

#include <string>

#include "frontend/ops/ops.h"

/// The products that ops.h leaves out. Its rules apply.
namespace gradplan::ops {

/// The operands are multiplied from left to right.
Value einsum(const std::string& equation, const Values& operands);
/// For each output feature o, x1 @ weight[o] @ x2 + bias[o].
Value bilinear(Value x1, Value x2, Value weight, Value bias);
/// beta * x + alpha * product, as in addmm: with a `beta` of 0, not even a NaN in `x` counts.
Value add_scaled(Value x, const Argument& beta, Value product, const Argument& alpha);

}  // namespace gradplan::ops

#pragma once

#include "frontend/ops/ops.h"

/// The losses that ops.h leaves out. Its rules apply.
namespace gradplan::ops {

Value smooth_l1_loss(Value x, const Argument& target, Reduction reduction, double beta);
Value huber_loss(Value x, const Argument& target, Reduction reduction, double delta);
Value soft_margin_loss(Value x, const Argument& target, Reduction reduction);
/// A probability outside [0, 1] gives NaN.
Value binary_cross_entropy(Value probabilities, Value target, Value weight, Reduction reduction);

}  // namespace gradplan::ops

#pragma once

#include <string>

#include "frontend/ops/ops.h"

/// The products that ops.h leaves out, and distances between rows. Its rules apply.
namespace gradplan::ops {

/// The operands are multiplied from left to right.
Value einsum(const std::string& equation, const Values& operands);
/// For each output feature o, x1 @ weight[o] @ x2 + bias[o].
Value bilinear(Value x1, Value x2, Value weight, Value bias);
/// beta * x + alpha * product, as in addmm: with a `beta` of 0, not even a NaN in `x` counts.
Value add_scaled(Value x, const Argument& beta, Value product, const Argument& alpha);

/// The p-norm of the difference between each row of `x1` and each row of `x2`.
Value cdist(Value x1, Value x2, double p);
/// The same for a `p` of 2, by a matrix product: faster, but less exact for near rows.
Value euclidean_dist(Value x1, Value x2);
/// The entries above the diagonal of cdist(x, x), by rows.
Value pdist(Value x, double p);

}  // namespace gradplan::ops

#pragma once

#include "frontend/ops/ops.h"

/// Eliminations of square matrices, with any leading axes. Each is a loop with a trip for every row, and has
/// no derivative: the loop's would keep a matrix for each trip, where a few products do. The rules of ops.h
/// apply.
namespace gradplan::ops {

/// The inverses, and for each the i32 number of its first zero pivot from 1, or 0. A singular one gives NaN.
Values inverse(Value x);
Value determinant(Value x);
/// The signs of the determinants, and the logarithms of their sizes.
Values log_determinant(Value x);
/// The factors, from one triangle of `x`, and for each the i32 order of its first leading minor that is not
/// positive definite, or 0.
Values cholesky(Value x, bool upper);

}  // namespace gradplan::ops

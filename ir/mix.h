#pragma once

#include "ir/ops.h"

namespace gradplan::ir {

extern const OpDef kMix;

/// A small matrix, row by row.
using Matrix = std::vector<Reals>;

/// `x` times `matrix` along each of `axes`. It is always stored, and each group of results that shares its
/// operands is computed at once. With no axes it is a stored copy.
Value mix(Value x, const Ints& axes = {}, const Matrix& matrix = {{1}});

/// Whether `x` is a slice or a transpose of a `mix`.
bool is_view_of_copy(Value x);

Matrix matrix_of(const Op& mix);
Matrix transposed(const Matrix& matrix);

}  // namespace gradplan::ir

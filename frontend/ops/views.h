#pragma once

#include "frontend/ops/ops.h"

/// The views that ops.h leaves out, and writing through any view. The rules of ops.h apply.
namespace gradplan::ops {

Value unflatten(Value x, int64_t dim, const Ints& sizes);
/// The diagonal becomes the last axis.
Value diagonal(Value x, int64_t offset, int64_t dim1, int64_t dim2);
/// Tensor.unfold: the windows along `dim`, with their elements along a new last axis.
Value unfold(Value x, int64_t dim, int64_t size, int64_t step);

/// A part with no elements is null.
Values split_with_sizes(Value x, const Ints& sizes, int64_t dim);
Values split(Value x, int64_t size, int64_t dim);
Values chunk(Value x, int64_t chunks, int64_t dim);
Values unbind(Value x, int64_t dim);

/// `base` with `value` in place of the elements of `view`, which was made from it by views alone. Throws
/// UserError if the view shows an element twice.
Value write_through(Value base, Value view, Value value);

}  // namespace gradplan::ops

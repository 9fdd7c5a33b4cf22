#pragma once

#include "frontend/ops/indexing.h"

/// The reductions that ops.h leaves out. Its rules apply.
namespace gradplan::ops {

Value nansum(Value x, const Dims& dims);
Value count_nonzero(Value x, const Dims& dims);
Value any(Value x, const Dims& dims);
Value all(Value x, const Dims& dims);

/// The element that is number `k`, from 1, in ascending order.
Selection kthvalue(Value x, int64_t k, int64_t dim, bool keepdim);
/// The lower of two middle elements, or NaN if there is one. Equal elements share the gradient of `median`.
Value median(Value x);
Selection median_dim(Value x, int64_t dim, bool keepdim);

}  // namespace gradplan::ops

#pragma once

#include "codegen/kernel/expr.h"
#include "ir/mix.h"

namespace gradplan::codegen {

/// `matrix` times each line of `block` along `axis`. `block` has the elements of `shape` in row-major order,
/// and both are updated. Sums that rows have in common are computed once.
void mix_along(ExprPool& pool, const ir::Matrix& matrix, int64_t axis, Shape& shape,
               std::vector<const Expr*>& block);

}  // namespace gradplan::codegen

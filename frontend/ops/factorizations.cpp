#include "frontend/ops/factorizations.h"

#include <limits>

#include "frontend/ops/arguments.h"
#include "frontend/ops/creation.h"
#include "frontend/ops/indexing.h"
#include "ir/indexing.h"
#include "ir/regions.h"

namespace gradplan::ops {
namespace {

/// With one leading axis.
Value as_batch(const char* name, Value x) {
  const Checker check(name, x);
  check.floating(x);
  check(x.rank() >= 2 && x.shape().back() == x.shape()[x.rank() - 2], "needs square matrices, but has {}",
        to_string(x.type()));
  const int64_t size = x.shape().back();
  return ir::reshape(ir::stop_gradient(x), {x.type().elements() / (size * size), size, size});
}

Shape leading_axes(Value x) { return {x.shape().begin(), x.shape().end() - 2}; }

/// The slice of `x` at a position along `axis`: one for all, or one for each matrix.
Value at(Value x, int64_t axis, Value position) {
  Shape shape = x.shape();
  shape[axis] = 1;
  const Value index = ir::broadcast(position, shape, ir::axis_range(0, position.rank()));
  return ops::squeeze(ir::gather(x, index, axis), {axis});
}

/// Runs `step` on the matrices and each row's number. Gives the last matrices, and the stacks of the rest.
Values for_each_row(Value matrices, const std::function<Values(Value, Value)>& step) {
  const int64_t size = matrices.shape()[1];
  return ir::scan(matrices.builder(), size, {matrices},
                  {ir::iota(matrices.builder(), {DType::i64, {size}}, 0)},
                  [&](const Values& given) { return step(given[0], given[1]); });
}

/// One step of Gauss-Jordan elimination, with the largest pivot of the column. An exchange negates the pivot
/// that it yields, so that their product is the determinant.
Values eliminate(Value matrices, Value step) {
  const Shape& shape = matrices.shape();
  const Value column = at(matrices, 2, step);
  const Value rows = ir::iota(step.builder(), {DType::i64, column.shape()}, 1);
  const Value current = ir::broadcast(step, column.shape(), {});
  const Value sizes = ir::abs(column);
  const Value best = ir::argmax(ir::select(ir::ge(rows, current), sizes, -1.0), 1);
  const Value pivot = at(column, 1, best);
  const Value divisor = ir::select(ir::eq(pivot, 0.0), 1.0, pivot);

  const auto by_row = [&](Value x) { return ir::broadcast(x, shape, {0, 1}); };
  const auto by_column = [&](Value x) { return ir::broadcast(x, shape, {0, 2}); };
  const auto for_column = [&](Value x) { return ir::broadcast(x, column.shape(), {0}); };
  const Value is_best = ir::eq(rows, for_column(best));
  const Value exchanged_column = ir::select(is_best, for_column(at(column, 1, step)), column);
  const Value factors = exchanged_column / for_column(divisor);
  const Value displaced = by_column(at(matrices, 1, step));
  const Value exchanged = ir::select(by_row(is_best), displaced, matrices);
  const Value pivot_row = at(matrices, 1, best);
  const Value scaled = by_column(pivot_row / ir::broadcast(divisor, pivot_row.shape(), {0}));
  const Value by_factors = by_row(factors);
  const Value cleared = exchanged - by_factors * by_column(pivot_row);
  const Value next = ir::select(by_row(ir::eq(rows, current)), scaled, cleared);
  const Value stays = ir::eq(best, ir::broadcast(step, best.shape(), {}));
  return {next, ir::select(stays, pivot, -pivot)};
}

/// The Schur complement, the factor's column and the pivot. As in LAPACK, a pivot that has no root stays.
Values take_root(Value matrices, Value step) {
  const Value column = at(matrices, 2, step);
  const Value pivot = at(column, 1, step);
  const Value pivots = ir::broadcast(pivot, column.shape(), {0});
  const Value rows = ir::iota(step.builder(), {DType::i64, column.shape()}, 1);
  const Value current = ir::broadcast(step, column.shape(), {});
  const Value scaled = column / ir::sqrt(pivots);
  const Value rooted = ir::select(ir::gt(pivots, 0.0), scaled, column);
  const Value factor = ir::select(ir::ge(rows, current), rooted, 0.0);
  const Value removed = ir::select(ir::gt(pivots, 0.0), factor, 0.0);
  const Value by_row = ir::broadcast(removed, matrices.shape(), {0, 1});
  return {matrices - by_row * ir::broadcast(removed, matrices.shape(), {0, 2}), factor, pivot};
}

/// For each matrix, the number from 1 of the first step that has failed, or 0.
Value first_failure(Value failed) {
  const auto none = static_cast<double>(failed.shape()[0] + 1);
  const Value numbers = ir::iota(failed.builder(), {DType::i32, failed.shape()}, 0) + 1.0;
  const Value first = ir::reduce_min(ir::select(failed, numbers, none), {0});
  return ir::select(ir::eq(first, none), 0.0, first);
}

}  // namespace

Values inverse(Value x) {
  const Value matrices = as_batch("inverse", x);
  const Shape& shape = matrices.shape();
  const int64_t size = shape[1];
  const Value identity = ir::broadcast(ops::eye(x.builder(), {x.dtype(), {size, size}}), shape, {1, 2});
  const Values results = for_each_row(ir::concat({matrices, identity}, 2), eliminate);
  const Value info = first_failure(ir::eq(results[1], 0.0));
  const Value is_regular = ir::broadcast(ir::eq(info, 0.0), shape, {0});
  const Value inverses = ir::select(is_regular, ir::slice_axis(results[0], 2, size, 2 * size),
                                    std::numeric_limits<double>::quiet_NaN());
  return {ir::reshape(inverses, x.shape()), ir::reshape(info, leading_axes(x))};
}

Value determinant(Value x) {
  const Value pivots = for_each_row(as_batch("det", x), eliminate)[1];
  return ir::reshape(ops::prod(pivots, {.dim = {0}}), leading_axes(x));
}

Values log_determinant(Value x) {
  const Value pivots = for_each_row(as_batch("slogdet", x), eliminate)[1];
  const Value sign = ops::prod(ir::sign(pivots), {.dim = {0}});
  const Value logarithm = ir::reduce_sum(ir::log(ir::abs(pivots)), {0});
  return {ir::reshape(sign, leading_axes(x)), ir::reshape(logarithm, leading_axes(x))};
}

Values cholesky(Value x, bool upper) {
  const Value matrices = as_batch("cholesky", x);
  const Values results = for_each_row(upper ? ir::transpose(matrices, {0, 2, 1}) : matrices, take_root);
  const Value factors = ir::transpose(results[1], upper ? Ints{1, 0, 2} : Ints{1, 2, 0});
  const Value info = first_failure(~ir::gt(results[2], 0.0));
  return {ir::reshape(factors, x.shape()), ir::reshape(info, leading_axes(x))};
}

}  // namespace gradplan::ops

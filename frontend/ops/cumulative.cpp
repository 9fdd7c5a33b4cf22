#include <limits>

#include "frontend/ops/arguments.h"
#include "frontend/ops/indexing.h"
#include "ir/indexing.h"

namespace gradplan::ops {
namespace {

constexpr double kLogOfZero = -std::numeric_limits<double>::infinity();

Value widened(Value x) { return is_float(x.dtype()) ? x : ir::convert(x, DType::i64); }

/// Multiplies one half of the axis by the other, until one element is left.
Value product_along(Value x, int64_t axis) {
  const Ints none(x.rank(), 0);
  for (int64_t size = x.shape()[axis]; size > 1; size = ceil_div(size, 2)) {
    Ints high = none;
    high[axis] = size % 2;
    const Value first = ir::slice_axis(x, axis, 0, ceil_div(size, 2));
    x = first * ir::pad(ir::slice_axis(x, axis, ceil_div(size, 2), size), none, high, none, 1);
  }
  return x;
}

// The result does not depend on the shift, so no derivative needs to pass through it.
Value log_add_exp(Value x, Value y) {
  const Value largest = ir::stop_gradient(ir::maximum(x, y));
  const Value shift = ir::select(ops::isfinite(largest), largest, 0.0);
  const Value first = ir::exp(x - shift);
  const Value sum = first + ir::exp(y - shift);
  // The logarithm never sees a zero, whose slope would put NaN into higher derivatives.
  const Value empty = ir::eq(sum, 0.0);
  return ir::select(empty, kLogOfZero, ir::log(ir::select(empty, 1.0, sum)) + shift);
}

Value running(const ir::OpDef& combine, Value x, int64_t axis) {
  return ir::accumulate(
      x, axis, [&](Value a, Value b) { return ir::binary(combine, a, b); },
      ir::identity_of(combine, x.dtype()));
}

Selection records(const char* name, const ir::OpDef& combine, Value x, int64_t dim) {
  const int64_t axis = Checker(name, x).axis(dim, x.rank());
  const Value line = with_an_axis(x);
  const Value keys = ir::stop_gradient(x.dtype() == DType::boolean ? ir::convert(line, DType::u8) : line);
  const Value equals_best = ir::eq(keys, running(combine, keys, axis));
  const Value is_record = equals_best | ir::ne(keys, keys);
  const Value positions = ir::iota(x.builder(), {ir::position_type(line.shape()[axis]), line.shape()}, axis);
  const Value latest = running(ir::kMaximum, ir::select(is_record, positions, 0.0), axis);
  return {ir::reshape(ir::gather(line, latest, axis), x.shape()),
          ir::reshape(ir::convert(latest, DType::i64), x.shape())};
}

}  // namespace

Value cumsum(Value x, int64_t dim) {
  const int64_t axis = Checker("cumsum", x).axis(dim, x.rank());
  return x.rank() == 0 ? widened(x) : ir::cumsum(widened(x), axis);
}

Value cumprod(Value x, int64_t dim) {
  const int64_t axis = Checker("cumprod", x).axis(dim, x.rank());
  return x.rank() == 0 ? widened(x) : ir::accumulate(widened(x), axis, std::multiplies<>(), 1);
}

Value prod(Value x, const Dims& dims) {
  const Ints axes = Checker("prod", x).axes(dims.dim, x.rank());
  x = widened(x);
  for (const int64_t axis : axes) x = product_along(x, axis);
  return dims.keepdim ? x : ops::squeeze(x, axes);
}

Value logcumsumexp(Value x, int64_t dim) {
  const Checker check("logcumsumexp", x);
  check.floating(x);
  const int64_t axis = check.axis(dim, x.rank());
  return x.rank() == 0 ? x : ir::accumulate(x, axis, log_add_exp, kLogOfZero);
}

Selection cummax(Value x, int64_t dim) { return records("cummax", ir::kMaximum, x, dim); }
Selection cummin(Value x, int64_t dim) { return records("cummin", ir::kMinimum, x, dim); }

}  // namespace gradplan::ops

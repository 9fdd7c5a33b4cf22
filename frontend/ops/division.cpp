#include "frontend/ops/arguments.h"
#include "frontend/ops/indexing.h"
#include "ir/conditions.h"
#include "ir/indexing.h"

namespace gradplan::ops {
namespace {

std::pair<Value, Value> numbers(const char* name, const Arguments& arguments) {
  const Checker check(name, arguments);
  const DType dtype = result_type(arguments);
  check(dtype != DType::boolean, "does not take bool; convert it with 'to'");
  if (const Argument& divisor = arguments[1]; !is_float(dtype)) {
    const Value own =
        materialize(check.builder(), divisor, {dtype, divisor.tensor ? divisor.tensor.shape() : Shape{}});
    ir::require(ir::ne(own, 0.0), "integer division by zero");
  }
  const Values both = unify(check, arguments, dtype);
  return {both[0], both[1]};
}

/// Where rounding the quotient toward zero rounded it up.
Value was_rounded_up(Value rest, Value divisor) {
  const Value negative = ir::lt(rest, 0.0);
  const Value signs_differ = ir::ne(negative, ir::lt(divisor, 0.0));
  return signs_differ & ir::ne(rest, 0.0);
}

}  // namespace

Value floor_divide(const Argument& x, const Argument& y) {
  const auto [a, b] = numbers("floor_divide", {x, y});
  if (!is_float(a.dtype())) return ir::floor_div(a, b);
  // Flooring a / b would be one too high wherever that quotient rounds up to an integer.
  const Value rest = ir::fmod(a, b);
  const Value whole = (a - rest) / b;
  const Value quotient = ops::round(whole - ir::convert(was_rounded_up(rest, b), a.dtype()));
  return ir::stop_gradient(ir::select(ir::eq(b, 0.0), a / b, quotient));
}

Value trunc_divide(const Argument& x, const Argument& y) {
  const auto [a, b] = numbers("div", {x, y});
  if (!is_float(a.dtype())) return ir::floor_div(a - ir::fmod(a, b), b);
  const Value ratio = a / b;
  const Value size = ir::floor(ir::abs(ratio));
  return ir::select(ir::lt(ratio, 0.0), -size, size);
}

Value remainder(const Argument& x, const Argument& y) {
  const auto [a, b] = numbers("remainder", {x, y});
  const Value rest = ir::fmod(a, b);
  return ir::select(was_rounded_up(rest, b), rest + b, rest);
}

Value fmod(const Argument& x, const Argument& y) {
  const auto [a, b] = numbers("fmod", {x, y});
  return ir::fmod(a, b);
}

Value round(Value x) {
  if (!is_float(x.dtype())) return x;
  const Value size = ir::abs(x);
  const Value below = ir::floor(size);
  const Value fraction = size - below;
  const Value is_odd = ir::ne(ir::floor(below * 0.5) * 2.0, below);
  const Value odd_tie = is_odd & ir::eq(fraction, 0.5);
  const Value nearest = below + ir::convert(odd_tie | ir::gt(fraction, 0.5), x.dtype());
  return ir::select(ir::lt(x, 0.0), -nearest, nearest);
}

}  // namespace gradplan::ops

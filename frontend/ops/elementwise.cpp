#include <cmath>
#include <limits>

#include "frontend/ops/arguments.h"

namespace gradplan::ops {
namespace {

// Beyond this, a product of floats loses more to rounding than `pow` does.
constexpr double kMaxProductExponent = 8;

Value combine(const char* name, const ir::OpDef& def, const Arguments& arguments, DType dtype) {
  return ir::apply(def, unify(Checker(name, arguments), arguments, dtype));
}

/// Multiplies the second argument by `alpha` first, which does not take part in promotion.
Value combine_scaled(const char* name, const ir::OpDef& def, const Arguments& arguments,
                     const Argument& alpha) {
  const Checker check(name, arguments);
  const DType dtype = result_type(arguments);
  check(is_float(dtype) || !is_float(alpha.dtype), "'alpha' must be an integer, since the arguments are");
  if (is_one(alpha)) return combine(name, def, arguments, dtype);
  const Values in = unify(check, {arguments[0], arguments[1], alpha}, dtype);
  return ir::apply(def, {in[0], ops::mul(in[1], in[2])});
}

/// `on_booleans` is what the operator means for them.
Value arithmetic(const char* name, const ir::OpDef& def, const ir::OpDef& on_booleans,
                 const Arguments& arguments) {
  const DType dtype = result_type(arguments);
  return combine(name, dtype == DType::boolean ? on_booleans : def, arguments, dtype);
}

Value compare(const char* name, const ir::OpDef& def, const Arguments& arguments, bool swapped = false) {
  Values in = unify(Checker(name, arguments), arguments, result_type(arguments));
  // The conversion rounds a number to the narrow tensor's type, as PyTorch does.
  for (Value& each : in) each = is_narrow(each.dtype()) ? ir::convert(each, DType::f32) : each;
  return ir::apply(def, swapped ? Values{in[1], in[0]} : in);
}

Value numeric(const char* name, Value x) {
  Checker(name, x)(x.dtype() != DType::boolean, "does not take bool; convert it with 'to'");
  return x;
}

Value power_by_squaring(Value x, int64_t exponent) {
  if (exponent <= 1) return exponent == 0 ? ir::full_like(x, 1) : x;
  const Value half = power_by_squaring(x, exponent / 2);
  const Value even = half * half;
  return exponent % 2 == 0 ? even : even * x;
}

/// Takes the bits of each exponent in turn. A negative power is a fraction, and so zero, unless `x` is 1 or
/// -1.
Value integer_power(Value x, Value exponent) {
  const Value negative = ir::lt(exponent, 0.0);
  const Value vanishes = negative & ir::ne(ir::abs(x), 1.0);
  Value result = ir::full_like(x, 1);
  for (int64_t bit = 0; bit < 8 * byte_size(x.dtype()); ++bit) {
    const Value is_set = ir::ne(ir::binary(ir::kShiftRight, exponent, static_cast<double>(bit)) & 1.0, 0.0);
    result = ir::select(is_set, result * x, result);
    x = x * x;
  }
  return ir::select(vanishes, 0.0, result);
}

Value constant_power(Value x, double exponent) {
  if (exponent == 0.5) return ir::sqrt(x);
  if (exponent == -0.5) return ir::rsqrt(x);
  if (exponent != std::floor(exponent) || std::abs(exponent) > kMaxProductExponent)
    return ir::pow(x, exponent);
  return power_by_squaring(exponent < 0 ? 1.0 / x : x, static_cast<int64_t>(std::abs(exponent)));
}

/// Where `bound` replaces a clamped value: where that is `beyond` it, or the bound is NaN.
Value binds(Value beyond, Value bound) {
  const std::optional<ir::Scalar> known = ir::constant_value(bound);
  const bool may_be_nan = is_float(bound.dtype()) && (!known || std::isnan(known->real));
  return may_be_nan ? beyond | ir::ne(bound, bound) : beyond;
}

}  // namespace

Value add(const Argument& x, const Argument& y, const Argument& alpha) {
  const DType dtype = result_type({x, y});
  return combine_scaled("add", dtype == DType::boolean ? ir::kOr : ir::kAdd, {x, y}, alpha);
}

Value mul(const Argument& x, const Argument& y) { return arithmetic("mul", ir::kMul, ir::kAnd, {x, y}); }

Value maximum(const Argument& x, const Argument& y) {
  return arithmetic("maximum", ir::kMaximum, ir::kOr, {x, y});
}

Value minimum(const Argument& x, const Argument& y) {
  return arithmetic("minimum", ir::kMinimum, ir::kAnd, {x, y});
}

Value sub(const Argument& x, const Argument& y, const Argument& alpha) {
  Checker("sub", {x, y})(x.dtype != DType::boolean && y.dtype != DType::boolean,
                         "does not take bool; use 'logical_not' or 'logical_xor', or convert it with 'to'");
  return combine_scaled("sub", ir::kSub, {x, y}, alpha);
}

Value div(const Argument& x, const Argument& y) {
  return combine("div", ir::kDiv, {x, y}, float_type(result_type({x, y})));
}

Value pow(const Argument& x, const Argument& exponent) {
  const Checker check("pow", {x, exponent});
  const DType dtype = result_type({x, exponent});
  if (is_float(dtype)) {
    if (exponent.tensor) return combine("pow", ir::kPow, {x, exponent}, dtype);
    return constant_power(ir::convert(x.tensor, dtype), exponent.real);
  }
  check(dtype != DType::boolean, "does not take bool; convert it with 'to'");
  if (exponent.tensor) {
    const Values in = unify(check, {x, exponent}, dtype);
    return integer_power(in[0], in[1]);
  }
  check(exponent.integer >= 0,
        "a power of integers cannot have a negative number as its exponent; convert them with 'to'");
  return power_by_squaring(ir::convert(x.tensor, dtype), exponent.integer);
}

// Selects, not maximum and minimum, which would halve the gradient at a bound.
Value clamp(Value x, const std::optional<Argument>& min, const std::optional<Argument>& max) {
  const Checker check("clamp", x);
  check(min || max, "needs 'min' or 'max'");
  Arguments arguments{x};
  if (min) arguments.push_back(*min);
  if (max) arguments.push_back(*max);
  const Values in = unify(check, arguments, result_type(arguments));
  Value result = in[0];
  if (min) result = ir::select(binds(ir::lt(result, in[1]), in[1]), in[1], result);
  if (max) result = ir::select(binds(ir::gt(result, in.back()), in.back()), in.back(), result);
  return result;
}

// It starts from the nearer end, so that weights of 0 and 1 are exact.
Value lerp(const Argument& start, const Argument& end, const Argument& weight) {
  const Arguments arguments{start, end, weight};
  const Values in = unify(Checker("lerp", arguments), arguments, float_type(result_type(arguments)));
  const Value difference = in[1] - in[0];
  if (!weight.tensor) {
    return std::abs(weight.real) < 0.5 ? in[0] + in[2] * difference : in[1] - difference * (1 - weight.real);
  }
  const Value near_start = ir::lt(ir::abs(in[2]), 0.5);
  const Value origin = ir::select(near_start, in[0], in[1]);
  return origin + ir::select(near_start, in[2], in[2] - 1.0) * difference;
}

Value where(Value condition, const Argument& x, const Argument& y) {
  const Checker check("where", condition);
  check(condition.dtype() == DType::boolean, "the condition must be bool, but is {}",
        to_string(condition.type()));
  TensorType type{result_type({x, y}), condition.shape()};
  for (const Value choice : {x.tensor, y.tensor}) {
    if (choice) type.shape = broadcast_shapes(check, type.shape, choice.shape());
  }
  return ir::apply(ir::kSelect, {broadcast_to(condition, type.shape), materialize(check.builder(), x, type),
                                 materialize(check.builder(), y, type)});
}

Value to(Value x, DType dtype) { return ir::convert(x, dtype); }

Value neg(Value x) { return -numeric("neg", x); }
Value abs(Value x) { return ir::abs(numeric("abs", x)); }
Value sign(Value x) { return x.dtype() == DType::boolean ? x : ir::sign(x); }
Value floor(Value x) { return is_float(x.dtype()) ? ir::floor(x) : numeric("floor", x); }
Value square(Value x) { return ops::pow(x, int64_t{2}); }
Value reciprocal(Value x) { return 1.0 / as_float(x); }
Value sqrt(Value x) { return ir::sqrt(as_float(x)); }
Value rsqrt(Value x) { return ir::rsqrt(as_float(x)); }
Value exp(Value x) { return ir::exp(as_float(x)); }
Value expm1(Value x) { return ir::expm1(as_float(x)); }
Value log(Value x) { return ir::log(as_float(x)); }
Value log1p(Value x) { return ir::log1p(as_float(x)); }
Value erf(Value x) { return ir::erf(as_float(x)); }
Value sin(Value x) { return ir::sin(as_float(x)); }
Value cos(Value x) { return ir::cos(as_float(x)); }

Value eq(const Argument& x, const Argument& y) { return compare("eq", ir::kEq, {x, y}); }
Value ne(const Argument& x, const Argument& y) { return compare("ne", ir::kNe, {x, y}); }
Value lt(const Argument& x, const Argument& y) { return compare("lt", ir::kLt, {x, y}); }
Value le(const Argument& x, const Argument& y) { return compare("le", ir::kLe, {x, y}); }
Value gt(const Argument& x, const Argument& y) { return compare("gt", ir::kLt, {x, y}, true); }
Value ge(const Argument& x, const Argument& y) { return compare("ge", ir::kLe, {x, y}, true); }

Value logical_and(const Argument& x, const Argument& y) {
  return combine("logical_and", ir::kAnd, {x, y}, DType::boolean);
}

Value logical_or(const Argument& x, const Argument& y) {
  return combine("logical_or", ir::kOr, {x, y}, DType::boolean);
}

Value logical_xor(const Argument& x, const Argument& y) {
  return combine("logical_xor", ir::kXor, {x, y}, DType::boolean);
}

Value logical_not(Value x) { return ~ir::convert(x, DType::boolean); }
Value isnan(Value x) { return ir::ne(x, x); }
Value isfinite(Value x) { return ir::lt(ir::abs(as_float(x)), std::numeric_limits<double>::infinity()); }

}  // namespace gradplan::ops

// A formula that branches feeds each side only the arguments that suit it, because a NaN on the side that a
// select drops would still reach the gradient. It branches by select, not by abs or maximum, whose
// derivatives at a tie are conventions.

#include "frontend/ops/math.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "frontend/ops/arguments.h"
#include "frontend/ops/indexing.h"
#include "ir/regions.h"
#include "ir/special.h"

namespace gradplan::ops {
namespace {

using std::numbers::ln2;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kHuge = 0x1p28;  // From here on, x^2 + 1 and x^2 - 1 round to x^2.

std::pair<Value, Value> promoted(const char* name, const Argument& x, const Argument& y) {
  const Values in = unify(Checker(name, {x, y}), {x, y}, result_type({x, y}));
  return {in[0], in[1]};
}

std::pair<Value, Value> floats(const char* name, const Argument& x, const Argument& y) {
  const Values in = unify(Checker(name, {x, y}), {x, y}, float_type(result_type({x, y})));
  return {in[0], in[1]};
}

/// The cosine of the angle whose sine is `x`. The product is the more accurate, but at 1 and -1 its gradient
/// would multiply zero by infinity.
Value cosine_of(Value x) {
  const Value plain = 1.0 - x * x;
  const Value rising = 1.0 + x;
  return ir::sqrt(ir::with_gradient_of((1.0 - x) * rising, plain));
}

/// sinh or cosh, given its formula for modest arguments. Beyond those it is half of exp|x|, which fits a
/// float for a little longer than exp|x| does.
Value hyperbolic(Value x, bool is_odd, Value (*formula)(Value)) {
  constexpr double kModest = 20;
  const Value is_far = ir::gt(ir::abs(x), kModest);
  const Value near = formula(ir::select(is_far, 0.0, x));
  const Value far = ir::exp(ir::abs(ir::select(is_far, x, 0.0)) - 1.0) * (std::numbers::e / 2);
  return ir::select(is_far, is_odd ? far * ir::sign(x) : far, near);
}

Value modest_sinh(Value x) {
  const Value rising = ir::expm1(x);
  return (rising - ir::expm1(-x)) * 0.5;
}

/// The derivative of a sum of exponentials would cancel near zero.
Value modest_cosh(Value x) {
  const Value half = modest_sinh(x * 0.5);
  return half * half * 2.0 + 1.0;
}

/// The logarithm of the sum of two powers. `unit` is the natural logarithm of their base.
Value add_logarithms(const std::pair<Value, Value>& logarithms, double unit) {
  const auto [a, b] = logarithms;
  const Value ordered = ir::gt(a, b);
  const Value larger = ir::select(ordered, a, b);
  const Value gap = ir::select(ordered, b, a) - larger;
  return larger + ir::softplus(ir::select(ir::eq(a, b) & ops::isinf(a), 0.0, gap) * unit) / unit;
}

/// Programs round such logarithms, so that of a power of the base must be an integer exactly.
Value logarithm_to_base(Value x, double base) {
  x = as_float(x);
  const Value estimate = ir::log(x) / std::log(base);
  const Value whole = ir::floor(estimate + 0.5);
  const Value is_power = ir::eq(ir::pow(base, whole), x) & ops::isfinite(whole);
  return estimate + ir::stop_gradient(ir::select(is_power, whole - estimate, 0.0));
}

/// x * logarithm(y), where `one` is the number whose logarithm is zero.
Value times_logarithm(const std::pair<Value, Value>& operands, Value (*logarithm)(Value), double one) {
  const auto [x, y] = operands;
  const Value vanishes = ir::eq(x, 0.0) & (ir::le(y, one - 1) | ir::eq(y, kInfinity));
  return x * logarithm(ir::select(vanishes, one, y));
}

Value bitwise(const char* name, const ir::OpDef& def, const Argument& x, const Argument& y) {
  const auto [a, b] = promoted(name, x, y);
  return ir::apply(def, {a, b});
}

Value shift(const ir::OpDef& def, Value x, Value count) {
  const Value fits = ir::ge(count, 0.0) & ir::lt(count, 8 * static_cast<double>(byte_size(x.dtype())));
  return ir::select(fits, ir::apply(def, {x, count}), 0.0);
}

}  // namespace

Value ceil(Value x) { return is_float(x.dtype()) ? -ir::floor(-x) : x; }
Value trunc(Value x) {
  return is_float(x.dtype()) ? ir::select(ir::lt(x, 0.0), ops::ceil(x), ir::floor(x)) : x;
}
Value frac(Value x) { return x - ops::trunc(x); }

Value round_to_decimals(Value x, int64_t decimals) {
  if (!is_float(x.dtype())) return x;
  const double scale = std::pow(10.0, std::abs(static_cast<double>(decimals)));
  return decimals < 0 ? ops::round(x / scale) * scale : ops::round(x * scale) / scale;
}

Value exp2(Value x) { return ir::pow(2.0, as_float(x)); }

Value log2(Value x) { return logarithm_to_base(x, 2); }
Value log10(Value x) { return logarithm_to_base(x, 10); }

Value logit(Value x, std::optional<double> eps) {
  Value p = as_float(x);
  if (eps && *eps >= 0) p = ir::select(ir::lt(p, *eps), *eps, ir::select(ir::gt(p, 1 - *eps), 1 - *eps, p));
  return ir::log(p) - ir::log1p(-p);
}

Value logaddexp(const Argument& x, const Argument& y) { return add_logarithms(floats("logaddexp", x, y), 1); }
Value logaddexp2(const Argument& x, const Argument& y) {
  return add_logarithms(floats("logaddexp2", x, y), ln2);
}

Value xlogy(const Argument& x, const Argument& y) {
  return times_logarithm(floats("xlogy", x, y), ir::log, 1);
}
Value xlog1py(const Argument& x, const Argument& y) {
  return times_logarithm(floats("xlog1py", x, y), ir::log1p, 0);
}

Value tan(Value x) {
  const Value sine = ops::sin(x);
  return sine / ops::cos(x);
}

Value asin(Value x) {
  x = as_float(x);
  return ir::atan2(x, cosine_of(x));
}

Value acos(Value x) {
  x = as_float(x);
  return ir::atan2(cosine_of(x), x);
}

Value atan(Value x) { return ir::atan2(as_float(x), 1.0); }

Value atan2(const Argument& y, const Argument& x) {
  const auto [up, across] = floats("atan2", y, x);
  return ir::atan2(up, across);
}

// The result does not depend on the scale, which only keeps the squares in range.
Value hypot(const Argument& x, const Argument& y) {
  const auto [a, b] = floats("hypot", x, y);
  const Value larger = ir::stop_gradient(ir::maximum(ir::abs(a), ir::abs(b)));
  const Value scale = ir::select(ir::gt(larger, 0.0) & ops::isfinite(larger), larger, 1.0);
  const Value length = ir::sqrt(ops::square(a / scale) + ops::square(b / scale)) * scale;
  return ir::select(ops::isinf(a) | ops::isinf(b), kInfinity, length);
}

Value sinc(Value x) {
  const Value angle = as_float(x) * std::numbers::pi;
  const Value zero = ir::eq(angle, 0.0);
  const Value nonzero = ir::select(zero, 1.0, angle);
  const Value near_zero = ir::select(zero, angle, 0.0);
  return ir::select(zero, 1.0 - near_zero * near_zero / 6.0, ir::sin(nonzero) / nonzero);
}

Value sinh(Value x) { return hyperbolic(as_float(x), true, modest_sinh); }
Value cosh(Value x) { return hyperbolic(as_float(x), false, modest_cosh); }

Value asinh(Value x) {
  x = as_float(x);
  const Value negative = ir::lt(x, 0.0);
  const Value size = ir::select(negative, -x, x);
  const Value huge = ir::gt(size, kHuge);
  const Value modest = ir::select(huge, 0.0, size);
  const Value squared = modest * modest;
  const Value exact = ir::log1p(modest + squared / (ir::sqrt(squared + 1.0) + 1.0));
  const Value result = ir::select(huge, ir::log(ir::select(huge, size, 1.0)) + ln2, exact);
  return ir::select(negative, -result, result);
}

Value acosh(Value x) {
  x = as_float(x);
  const Value huge = ir::gt(x, kHuge);
  const Value excess = ir::select(huge, 2.0, x) - 1.0;
  const Value root = ir::sqrt(excess);
  const Value exact = ir::log1p(excess + root * ir::sqrt(excess + 2.0));
  return ir::select(huge, ir::log(ir::select(huge, x, 1.0)) + ln2, exact);
}

Value atanh(Value x) {
  x = as_float(x);
  const Value rising = ir::log1p(x);
  return (rising - ir::log1p(-x)) * 0.5;
}

Value erfc(Value x) { return ir::erfc(as_float(x)); }
Value erfinv(Value x) { return ir::erfinv(as_float(x)); }
Value lgamma(Value x) { return ir::lgamma(as_float(x)); }
Value digamma(Value x) { return ir::polygamma(as_float(x), 0); }
Value polygamma(int64_t n, Value x) { return ir::polygamma(as_float(x), n); }

Value addcmul(Value x, Value a, Value b, const Argument& value) {
  return ops::add(x, ops::mul(is_one(value) ? a : ops::mul(a, value), b));
}

Value addcdiv(Value x, Value a, Value b, const Argument& value) {
  return ops::add(x, ops::div(is_one(value) ? a : ops::mul(a, value), b));
}

Value fmax(const Argument& x, const Argument& y) {
  const auto [a, b] = promoted("fmax", x, y);
  return ir::select(ir::ge(a, b) | ops::isnan(b), a, b);
}

Value fmin(const Argument& x, const Argument& y) {
  const auto [a, b] = promoted("fmin", x, y);
  return ir::select(ir::le(a, b) | ops::isnan(b), a, b);
}

Value copysign(const Argument& x, const Argument& sign) {
  const auto [a, b] = floats("copysign", x, sign);
  const Value size = ir::abs(a);
  return ir::select(ir::signbit(b), -size, size);
}

Value signbit(Value x) { return is_float(x.dtype()) ? ir::signbit(x) : ops::lt(x, int64_t{0}); }
Value isinf(Value x) { return ir::eq(ir::abs(as_float(x)), kInfinity); }

Value nan_to_num(Value x, double nan, std::optional<double> posinf, std::optional<double> neginf) {
  if (!is_float(x.dtype())) return x;
  const double largest = x.dtype() == DType::f64   ? std::numeric_limits<double>::max()
                         : x.dtype() == DType::f32 ? std::numeric_limits<float>::max()
                         : x.dtype() == DType::f16 ? 0x1.ffcp15
                                                   : 0x1.fep127;
  Value result = ir::select(ops::isnan(x), nan, x);
  result = ir::select(ir::eq(x, kInfinity), posinf.value_or(largest), result);
  return ir::select(ir::eq(x, -kInfinity), neginf.value_or(-largest), result);
}

Value masked_fill(Value x, Value mask, const Argument& value) {
  return ops::where(mask, materialize(x.builder(), value, {x.dtype(), {}}), x);
}

Value bitwise_not(Value x) { return ~x; }
Value bitwise_and(const Argument& x, const Argument& y) { return bitwise("bitwise_and", ir::kAnd, x, y); }
Value bitwise_or(const Argument& x, const Argument& y) { return bitwise("bitwise_or", ir::kOr, x, y); }
Value bitwise_xor(const Argument& x, const Argument& y) { return bitwise("bitwise_xor", ir::kXor, x, y); }

Value bitwise_left_shift(const Argument& x, const Argument& count) {
  const auto [bits, by] = promoted("bitwise_left_shift", x, count);
  return shift(ir::kShiftLeft, bits, by);
}

// The IR's shift brings in zeros, so a negative number is shifted as its complement.
Value bitwise_right_shift(const Argument& x, const Argument& count) {
  const auto [bits, by] = promoted("bitwise_right_shift", x, count);
  const Value sign = -ir::convert(ir::lt(bits, 0.0), bits.dtype());
  return shift(ir::kShiftRight, bits ^ sign, by) ^ sign;
}

}  // namespace gradplan::ops

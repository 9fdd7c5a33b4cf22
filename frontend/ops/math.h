#pragma once

#include "frontend/ops/ops.h"

/// The elementwise functions that ops.h leaves out. Its rules apply.
namespace gradplan::ops {

Value ceil(Value x);
Value trunc(Value x);
Value frac(Value x);
Value round_to_decimals(Value x, int64_t decimals);

Value exp2(Value x);
Value log2(Value x);
Value log10(Value x);
/// With `eps`, `x` is first clamped to [eps, 1 - eps].
Value logit(Value x, std::optional<double> eps);
Value logaddexp(const Argument& x, const Argument& y);
Value logaddexp2(const Argument& x, const Argument& y);
/// x * log(y) and x * log1p(y), which are zero where `x` is.
Value xlogy(const Argument& x, const Argument& y);
Value xlog1py(const Argument& x, const Argument& y);

Value tan(Value x);
Value asin(Value x);
Value acos(Value x);
Value atan(Value x);
Value atan2(const Argument& y, const Argument& x);
Value hypot(const Argument& x, const Argument& y);
Value sinc(Value x);
Value sinh(Value x);
Value cosh(Value x);
Value asinh(Value x);
Value acosh(Value x);
Value atanh(Value x);

Value erfc(Value x);
Value erfinv(Value x);
Value lgamma(Value x);
Value digamma(Value x);
Value polygamma(int64_t n, Value x);

/// x + value * a * b and x + value * a / b
Value addcmul(Value x, Value a, Value b, const Argument& value);
Value addcdiv(Value x, Value a, Value b, const Argument& value);
/// These prefer a number to a NaN.
Value fmax(const Argument& x, const Argument& y);
Value fmin(const Argument& x, const Argument& y);
Value copysign(const Argument& x, const Argument& sign);
Value signbit(Value x);
Value isinf(Value x);
/// By default an infinity becomes the largest finite number of its sign.
Value nan_to_num(Value x, double nan, std::optional<double> posinf, std::optional<double> neginf);
Value masked_fill(Value x, Value mask, const Argument& value);

Value bitwise_not(Value x);
Value bitwise_and(const Argument& x, const Argument& y);
Value bitwise_or(const Argument& x, const Argument& y);
Value bitwise_xor(const Argument& x, const Argument& y);
/// A count that is negative or not below the width shifts every bit out.
Value bitwise_left_shift(const Argument& x, const Argument& count);
Value bitwise_right_shift(const Argument& x, const Argument& count);

}  // namespace gradplan::ops

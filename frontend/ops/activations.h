#pragma once

#include "frontend/ops/ops.h"

/// The activations that ops.h leaves out. Its rules apply.
namespace gradplan::ops {

/// Unlike clamp, it passes no gradient at the bounds.
Value hardtanh(Value x, const Argument& min, const Argument& max);
Value relu6(Value x);
Value hardsigmoid(Value x);
Value hardswish(Value x);
Value hardshrink(Value x, double lambda);
Value softshrink(Value x, double lambda);
Value threshold(Value x, const Argument& threshold, const Argument& value);
/// `weight` has one slope, or one for each channel.
Value prelu(Value x, Value weight);
/// ATen's elu: scale * x where that is positive, and scale * alpha * expm1(input_scale * x) elsewhere.
Value scaled_elu(Value x, double alpha, double scale, double input_scale);
Value celu(Value x, double alpha);
Value selu(Value x);
Value mish(Value x);
Value glu(Value x, int64_t dim);
/// As softmax, but zeros where all of `dim` is -inf.
Value safe_softmax(Value x, int64_t dim);

}  // namespace gradplan::ops

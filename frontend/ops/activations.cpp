#include "frontend/ops/activations.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "frontend/ops/arguments.h"

namespace gradplan::ops {
namespace {

Value along(const char* name, Value (*function)(Value, int64_t), Value x, int64_t dim) {
  const Checker check(name, x);
  check.floating(x);
  const int64_t axis = check.axis(dim, x.rank());
  return ir::reshape(function(x.rank() == 0 ? ir::reshape(x, {1}) : x, axis), x.shape());
}

}  // namespace

Value relu(Value x) {
  Checker("relu", x)(x.dtype() != DType::boolean, "does not take bool");
  return is_float(x.dtype()) ? ir::relu(x) : ir::maximum(x, 0.0);
}

Value leaky_relu(Value x, double negative_slope) {
  Checker("leaky_relu", x).floating(x);
  const Value positive = ir::gt(x, 0.0);
  return ir::select(positive, x, x * negative_slope);
}

Value scaled_elu(Value x, double alpha, double scale, double input_scale) {
  Checker("elu", x).floating(x);
  const Value positive = ir::gt(x, 0.0);
  // The inner select keeps an overflow on the unused side out of the gradient.
  const Value negative_part = ir::select(positive, 0.0, x);
  const Value saturated = ir::expm1(input_scale == 1 ? negative_part : negative_part * input_scale);
  return ir::select(positive, scale == 1 ? x : x * scale, saturated * (alpha * scale));
}

Value elu(Value x, double alpha) { return scaled_elu(x, alpha, 1, 1); }
Value celu(Value x, double alpha) { return scaled_elu(x, alpha, 1, 1 / alpha); }
Value selu(Value x) { return scaled_elu(x, 1.6732632423543772, 1.0507009873554805, 1); }

Value gelu(Value x, GeluApproximation approximate) {
  Checker("gelu", x).floating(x);
  constexpr double kCubic = 0.044715;
  const Value odd = approximate == GeluApproximation::tanh
                        ? ir::tanh((x + x * x * x * kCubic) * std::sqrt(2 / std::numbers::pi))
                        : ir::erf(x * (1 / std::numbers::sqrt2));
  return x * ((odd + 1.0) * 0.5);
}

Value silu(Value x) {
  Checker("silu", x).floating(x);
  return x * ir::logistic(x);
}

Value sigmoid(Value x) { return ir::logistic(as_float(x)); }
Value tanh(Value x) { return ir::tanh(as_float(x)); }

Value softplus(Value x, double beta, double threshold) {
  Checker("softplus", x).floating(x);
  const Value scaled = beta == 1 ? x : x * beta;
  const Value smooth = beta == 1 ? ir::softplus(x) : ir::softplus(scaled) / beta;
  return ir::select(ir::gt(scaled, threshold), x, smooth);
}

Value log_sigmoid(Value x) {
  Checker("log_sigmoid", x).floating(x);
  return -ir::softplus(-x);
}

Value softmax(Value x, int64_t dim) { return along("softmax", ir::softmax, x, dim); }
Value log_softmax(Value x, int64_t dim) { return along("log_softmax", ir::log_softmax, x, dim); }

Value safe_softmax(Value x, int64_t dim) {
  const Value masked =
      ops::eq(ops::amax(x, {.dim = {dim}, .keepdim = true}), -std::numeric_limits<double>::infinity());
  return ops::where(masked, 0.0, ops::softmax(ops::where(masked, 0.0, x), dim));
}

Value hardtanh(Value x, const Argument& min, const Argument& max) {
  const Values in = unify(Checker("hardtanh", x), {x, min, max}, x.dtype());
  const Value raised = ir::select(ir::le(x, in[1]), in[1], x);
  return ir::select(ir::ge(raised, in[2]), in[2], raised);
}

Value relu6(Value x) { return hardtanh(x, 0.0, 6.0); }

Value hardsigmoid(Value x) {
  Checker("hardsigmoid", x).floating(x);
  return (hardtanh(x, -3.0, 3.0) + 3.0) / 6.0;
}

Value hardswish(Value x) { return x * hardsigmoid(x); }

Value hardshrink(Value x, double lambda) {
  Checker("hardshrink", x).floating(x);
  return ir::select(ir::le(ir::abs(x), lambda), 0.0, x);
}

Value softshrink(Value x, double lambda) {
  Checker("softshrink", x).floating(x);
  const Value shrunk = x - ir::sign(x) * lambda;
  return ir::select(ir::le(ir::abs(x), lambda), 0.0, shrunk);
}

Value threshold(Value x, const Argument& threshold, const Argument& value) {
  const Values in = unify(Checker("threshold", x), {x, threshold, value}, x.dtype());
  return ir::select(ir::le(x, in[1]), in[2], x);
}

Value prelu(Value x, Value weight) {
  const Checker check("prelu", x);
  check.floating(x);
  const bool shared = weight.type().elements() == 1;
  check.companion("weight", weight, x, shared || x.rank() < 2 ? weight.shape() : Shape{x.shape()[1]});
  const Value slope =
      shared ? ir::broadcast(ir::reshape(weight, {}), x.shape(), {}) : ir::broadcast(weight, x.shape(), {1});
  const Value positive = ir::gt(x, 0.0);
  return ir::select(positive, x, x * slope);
}

Value mish(Value x) {
  Checker("mish", x).floating(x);
  return x * ir::tanh(ir::softplus(x));
}

Value glu(Value x, int64_t dim) {
  const Checker check("glu", x);
  check.floating(x);
  const int64_t axis = check.axis(dim, x.rank());
  check(x.rank() > 0 && x.shape()[axis] % 2 == 0, "cannot halve dim {} of {}", dim, to_string(x.shape()));
  const int64_t half = x.shape()[axis] / 2;
  const Value gate = ir::logistic(ir::slice_axis(x, axis, half, 2 * half));
  return ir::slice_axis(x, axis, 0, half) * gate;
}

}  // namespace gradplan::ops

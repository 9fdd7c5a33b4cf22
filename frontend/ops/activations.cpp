#include <cmath>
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

Value elu(Value x, double alpha) {
  Checker("elu", x).floating(x);
  const Value positive = ir::gt(x, 0.0);
  // The inner select keeps an overflow on the unused side out of the gradient.
  return ir::select(positive, x, ir::expm1(ir::select(positive, 0.0, x)) * alpha);
}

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

}  // namespace gradplan::ops

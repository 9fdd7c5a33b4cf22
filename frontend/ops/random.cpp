#include "frontend/ops/random.h"

#include <numbers>

#include "frontend/ops/arguments.h"

namespace gradplan::ops {
namespace {

/// Makes one choice for each index of the first `axes` axes.
Value drop(Generator& generator, Value x, int64_t axes, double p, bool training) {
  const Checker check("dropout", x);
  check(p >= 0 && p <= 1, "'p' must be from 0 to 1, but is {}", p);
  check.floating(x);
  check(axes <= x.rank(), "the input needs batch and channel axes, but is {}", to_string(x.type()));
  if (!training || p == 0) return x;
  if (p == 1) return x * 0.0;
  const Ints leading = ir::axis_range(0, axes);
  const Value keep = ir::ge(generator.rand({DType::f32, ir::pick(x.shape(), leading)}), p);
  // A product, not a select: in PyTorch a dropped NaN stays NaN.
  return x * ir::broadcast(ir::convert(keep, x.dtype()) * (1 / (1 - p)), x.shape(), leading);
}

}  // namespace

Value Generator::draw(const char* name, const TensorType& type) {
  Checker(name, state_.builder())(is_float(type.dtype), "draws floats, not {}", to_string(type.dtype));
  if (draws_ == 0) {
    seed_ = state_.declare({"random.seed", {DType::i64, {}}, StateRole::seed});
    counter_ = state_.declare({"random.counter", {DType::i64, {}}, StateRole::counter});
    state_.assign("random.counter", counter_ + 1.0);
  }
  return ir::convert(ir::random(seed_, counter_, draws_++, type.shape), type.dtype);
}

Value Generator::rand(const TensorType& type) { return draw("rand", type); }

// The Box-Muller transform.
Value Generator::randn(const TensorType& type) {
  const Value radius = ir::sqrt(ir::log(1.0 - draw("randn", type)) * -2.0);
  return radius * ir::cos(draw("randn", type) * (2 * std::numbers::pi));
}

Value dropout(Generator& generator, Value x, double p, bool training) {
  return drop(generator, x, x.rank(), p, training);
}

Value feature_dropout(Generator& generator, Value x, double p, bool training) {
  return drop(generator, x, 2, p, training);
}

}  // namespace gradplan::ops

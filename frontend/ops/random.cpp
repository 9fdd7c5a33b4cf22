#include "frontend/ops/random.h"

#include <cmath>
#include <numbers>

#include "frontend/ops/arguments.h"
#include "frontend/ops/indexing.h"

namespace gradplan::ops {
namespace {

constexpr double kBitsPerDraw = 24;
/// What SELU tends to, negated.
constexpr double kSeluFloor = 1.7580993408473766;

/// Makes one choice for each index of the first `axes` axes.
Value drop(Generator& generator, Value x, int64_t axes, double p, bool training, bool alpha = false) {
  const Checker check("dropout", x);
  check(p >= 0 && p <= 1, "'p' must be from 0 to 1, but is {}", p);
  check.floating(x);
  check(axes <= x.rank(), "the input needs batch and channel axes, but is {}", to_string(x.type()));
  if (!training || p == 0) return x;
  if (p == 1) return x * 0.0;
  const Ints leading = ir::axis_range(0, axes);
  const Value keep = ir::ge(generator.rand({DType::f32, ir::pick(x.shape(), leading)}), p);
  const double scale = alpha ? 1 / std::sqrt((kSeluFloor * kSeluFloor * p + 1) * (1 - p)) : 1 / (1 - p);
  // A product, not a select: in PyTorch a dropped NaN stays NaN.
  const Value kept = ir::convert(keep, x.dtype());
  const Value scaled = x * ir::broadcast(kept * scale, x.shape(), leading);
  return alpha ? scaled + ir::broadcast((kept + (p - 1)) * (kSeluFloor * scale), x.shape(), leading) : scaled;
}

/// Non-negative i64 numbers made of the bits of several draws.
Value random_bits(Generator& generator, const Shape& shape, int draws) {
  Value bits;
  for (int i = 0; i < draws; ++i) {
    const Value next = ir::convert(generator.rand({DType::f32, shape}) * std::exp2(kBitsPerDraw), DType::i64);
    bits = i == 0 ? next : ir::binary(ir::kShiftLeft, bits, kBitsPerDraw) | next;
  }
  return ir::binary(ir::kShiftRight, bits, 1.0);
}

}  // namespace

Generator::Trip::Trip(Generator& generator, Value number, int64_t trips)
    : generator_(generator), outer_(generator.trip_) {
  generator.trip_ = outer_ ? outer_ * static_cast<double>(trips) + number : number;
}

Value Generator::draw(const char* name, const TensorType& type) {
  Checker(name, state_.builder())(is_float(type.dtype), "draws floats, not {}", to_string(type.dtype));
  if (draws_ == 0) {
    seed_ = state_.declare({"random.seed", {DType::i64, {}}, StateRole::seed});
    counter_ = state_.declare({"random.counter", {DType::i64, {}}, StateRole::counter});
    state_.count_calls("random.counter");
  }
  // The large odd factor keeps the seeds of one run's trips apart from those of runs with nearby seeds.
  const Value seed = trip_ ? ops::add(seed_, trip_, int64_t{0x61C8864680B583EB}) : seed_;
  return ir::convert(ir::random(seed, counter_, draws_++, type.shape), type.dtype);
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

Value alpha_dropout(Generator& generator, Value x, double p, bool training) {
  return drop(generator, x, x.rank(), p, training, true);
}

Value feature_alpha_dropout(Generator& generator, Value x, double p, bool training) {
  return drop(generator, x, 2, p, training, true);
}

Value rrelu(Generator& generator, Value x, double lower, double upper, bool training) {
  if (!training) return ops::leaky_relu(x, (lower + upper) / 2);
  const Value slope = generator.rand(x.type()) * (upper - lower) + lower;
  return x * ir::select(ir::le(x, 0.0), slope, 1.0);
}

Value bernoulli(Generator& generator, const Shape& shape, const Argument& p) {
  return ops::lt(generator.rand({DType::f32, shape}), p);
}

// Code takes its logarithm, so the draw is moved off zero, by half a step.
Value exponential(Generator& generator, const TensorType& type) {
  return -ir::log1p(-ir::maximum(generator.rand(type), std::exp2(-kBitsPerDraw - 1)));
}

// The bits exceed the range so far that the remainder has no bias to speak of.
Value randint(Generator& generator, const Shape& shape, int64_t low, int64_t high) {
  int64_t range = 0;
  Checker("randint", generator.builder())(low < high && !__builtin_sub_overflow(high, low, &range),
                                          "cannot draw from [{}, {})", low, high);
  return ops::add(ops::remainder(random_bits(generator, shape, range <= (1 << 20) ? 2 : 3), range), low);
}

Value randperm(Generator& generator, int64_t n) {
  return ops::argsort(random_bits(generator, {n}, 3), 0, false);
}

Value multinomial(Generator& generator, Value weights, int64_t samples, bool replacement) {
  weights = ops::detach(weights);
  // Each class waits an exponential time at the rate of its weight, and the first to arrive are drawn.
  if (!replacement || samples == 1) {
    return ops::topk(weights / exponential(generator, weights.type()), samples, -1, true).indices;
  }
  const Value bounds = ops::unsqueeze(ops::cumsum(weights, -1), -2);
  Shape shape = weights.shape();
  shape.back() = samples;
  const Value draws = ops::unsqueeze(generator.rand({weights.dtype(), shape}), -1);
  const Value points = ops::mul(draws, ops::narrow(bounds, -1, -1, 1));
  return ops::sum(ops::le(bounds, points), {.dim = {-1}});
}

}  // namespace gradplan::ops

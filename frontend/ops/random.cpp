#include "frontend/ops/random.h"

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "frontend/ops/arguments.h"
#include "frontend/ops/domains.h"
#include "frontend/ops/indexing.h"
#include "frontend/ops/math.h"
#include "ir/conditions.h"

namespace gradplan::ops {
namespace {

constexpr int kBitsPerDraw = 24;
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
  // These are the bits of bernoulli(1 - p), with which PyTorch's eager code drops.
  const Value keep =
      ir::lt(generator.rand_for(Distribution::bernoulli, {DType::f32, ir::pick(x.shape(), leading)}), 1 - p);
  const double scale = alpha ? 1 / std::sqrt((kSeluFloor * kSeluFloor * p + 1) * (1 - p)) : 1 / (1 - p);
  // A product, not a select: in PyTorch a dropped NaN stays NaN.
  const Value kept = ir::convert(keep, x.dtype());
  const Value scaled = x * ir::broadcast(kept * scale, x.shape(), leading);
  return alpha ? scaled + ir::broadcast((kept + (p - 1)) * (kSeluFloor * scale), x.shape(), leading) : scaled;
}

/// The bits of a float's significand.
int digits_of(DType dtype) {
  if (is_narrow(dtype)) return dtype == DType::f16 ? 11 : 8;
  return dtype == DType::f32 ? 24 : 53;
}

/// The type in which draws of `dtype` are worked out, before they are rounded once.
DType working_type(DType dtype) { return dtype == DType::f64 ? dtype : DType::f32; }

/// i64 numbers of kBitsPerDraw random bits.
Value random_digit(Generator& generator, const Shape& shape) {
  return ir::convert(generator.rand_for(Distribution::integer, {DType::f32, shape}) * std::exp2(kBitsPerDraw),
                     DType::i64);
}

/// An argument in its own shape.
Value parameter(Generator& generator, const Argument& argument, DType dtype) {
  const Shape shape = argument.tensor ? argument.tensor.shape() : Shape{};
  return ops::detach(materialize(generator.builder(), argument, {dtype, shape}));
}

/// A number is checked as it is, before it is rounded.
Value exactly(Generator& generator, const Argument& argument) {
  return parameter(generator, argument, argument.tensor ? working_type(argument.dtype) : DType::f64);
}

/// The largest float of `dtype` that is at most `number`, or with `upward` the smallest that is at least
/// that.
double representable(int64_t number, DType dtype, bool upward) {
  const uint64_t size = number < 0 ? 0 - static_cast<uint64_t>(number) : number;
  const int dropped = std::max(static_cast<int>(std::bit_width(size)) - digits_of(dtype), 0);
  const int64_t below = number >> dropped;
  return std::ldexp(static_cast<double>(below + (upward && below << dropped != number ? 1 : 0)), dropped);
}

}  // namespace

Generator::Trip::Trip(Generator& generator, Value number, int64_t trips)
    : generator_(generator), outer_(generator.trip_) {
  generator.trip_ = outer_ ? outer_ * static_cast<double>(trips) + number : number;
}

Generator::Seeds::Seeds(Generator& generator, Values seeds) : generator_(generator) {
  generator.seeds_ = std::move(seeds);
  generator.seed_index_ = 0;
  generator.draws_from_seed_ = 0;
}

void Generator::next_seed() {
  ++seed_index_;
  draws_from_seed_ = 0;
}

Value Generator::draw_from_state(const Shape& shape) {
  if (draws_ == 0) {
    seed_ = state_.declare({"random.seed", {DType::i64, {}}, StateRole::seed});
    counter_ = state_.declare({"random.counter", {DType::i64, {}}, StateRole::counter});
    state_.count_calls("random.counter");
  }
  // The large odd factor keeps the seeds of one run's trips apart from those of runs with nearby seeds.
  const Value seed = trip_ ? ops::add(seed_, trip_, int64_t{0x61C8864680B583EB}) : seed_;
  return ir::random(seed, counter_, draws_++, shape);
}

// The seed is the last of the three keys, so that the encryption of the other two is folded.
Value Generator::draw_from_seed(Distribution distribution, const Shape& shape) {
  internal_check(seed_index_ < seeds_.size(), "{} seed(s) are too few for the operator", seeds_.size());
  const auto key = [&](int64_t number) {
    return ir::constant(builder(), {DType::i64, {}}, ir::Scalar{.integer = number});
  };
  const Values keys{key(static_cast<int64_t>(distribution)), key(draws_from_seed_++), seeds_[seed_index_]};
  return builder().add(ir::kRandom, keys, {}, TensorType{DType::f32, shape})[0];
}

Value Generator::draw(Distribution distribution, const TensorType& type) {
  const Checker check(distribution == Distribution::normal ? "randn" : "rand", builder());
  check(is_float(type.dtype), "draws floats, not {}", to_string(type.dtype));
  const auto next = [&] {
    const Value drawn =
        seeds_.empty() ? draw_from_state(type.shape) : draw_from_seed(distribution, type.shape);
    return ir::convert(drawn, working_type(type.dtype));
  };
  if (type.dtype != DType::f64) return next();
  const Value first = next();
  const Value two = first + next() * std::exp2(-kBitsPerDraw);
  const int digits = digits_of(DType::f64);
  return two + ir::floor(next() * std::exp2(digits - 2 * kBitsPerDraw)) * std::exp2(-digits);
}

Value Generator::rand(const TensorType& type) { return rand_for(Distribution::uniform, type); }

Value Generator::rand_for(Distribution distribution, const TensorType& type) {
  const Value wide = draw(distribution, type);
  if (!is_narrow(type.dtype)) return wide;
  return ir::convert(ir::minimum(wide, 1 - std::exp2(-digits_of(type.dtype))), type.dtype);
}

// The Box-Muller transform.
Value Generator::randn(const TensorType& type) {
  const Value radius = ir::sqrt(ir::log(1.0 - draw(Distribution::normal, type)) * -2.0);
  return ir::convert(radius * ir::cos(draw(Distribution::normal, type) * (2 * std::numbers::pi)), type.dtype);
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

Value uniform(Generator& generator, const TensorType& type, const Argument& low, const Argument& high) {
  const Value given_low = exactly(generator, low);
  const Value width = ops::sub(exactly(generator, high), given_low);
  require_non_negative("the width of uniform's range", width);
  const DType wide = working_type(type.dtype);
  const auto rounded = [&](Value x) { return ir::convert(ir::convert(x, type.dtype), wide); };
  const Value start = rounded(parameter(generator, low, wide));
  const Value end = rounded(parameter(generator, high, wide));
  const Value x = rounded(ops::lerp(start, end, generator.rand({wide, type.shape})));
  // A draw that rounds up to the end wraps around.
  return ir::convert(ops::where(ops::lt(x, end), x, start), type.dtype);
}

Value normal(Generator& generator, const TensorType& type, const Argument& mean, const Argument& deviation) {
  require_non_negative("the standard deviation of normal", exactly(generator, deviation));
  const DType wide = working_type(type.dtype);
  const Value draw = generator.randn({wide, type.shape});
  const Value spread = ops::mul(draw, parameter(generator, deviation, wide));
  return ops::add(spread, parameter(generator, mean, wide));
}

Value log_normal(Generator& generator, const TensorType& type, const Argument& mean,
                 const Argument& deviation) {
  require_positive("the standard deviation of log_normal", exactly(generator, deviation));
  return ir::exp(normal(generator, type, mean, deviation));
}

Value bernoulli(Generator& generator, const Shape& shape, const Argument& p) {
  require_probability("the probability of bernoulli", exactly(generator, p));
  const DType dtype = p.tensor && p.tensor.rank() > 0 ? working_type(p.dtype) : DType::f32;
  return ops::lt(generator.rand_for(Distribution::bernoulli, {dtype, shape}), p);
}

// Code takes its logarithm, so the draw is moved off zero, by half a step, and may not round to it.
Value exponential(Generator& generator, const TensorType& type, const Argument& rate) {
  constexpr double kLeastFloat16 = 0x1p-24;
  require_positive("the rate of exponential", exactly(generator, rate));
  const DType wide = working_type(type.dtype);
  const Value draw = ir::maximum(generator.rand_for(Distribution::exponential, {wide, type.shape}),
                                 std::exp2(-digits_of(wide) - 1));
  const Value time = ops::div(-ir::log1p(-draw), rate);
  return ir::convert(type.dtype == DType::f16 ? ir::maximum(time, kLeastFloat16) : time, type.dtype);
}

Value cauchy(Generator& generator, const TensorType& type, const Argument& median, const Argument& scale) {
  require_positive("the scale of cauchy", exactly(generator, scale));
  const DType wide = working_type(type.dtype);
  const Value angle = (generator.rand_for(Distribution::cauchy, {wide, type.shape}) - 0.5) * std::numbers::pi;
  const Value spread = ops::mul(ops::tan(angle), parameter(generator, scale, wide));
  return ops::add(spread, parameter(generator, median, wide));
}

Value geometric(Generator& generator, const TensorType& type, const Argument& p) {
  const Value chance = parameter(generator, p, DType::f64);
  const Value is_positive = ir::gt(chance, 0.0);
  ir::require(is_positive & ir::lt(chance, 1.0),
              "the probability of geometric must be between 0 and 1, but is {}", chance);
  const DType wide = working_type(type.dtype);
  const Value draw = generator.rand_for(Distribution::geometric, {wide, type.shape});
  return ir::floor(ops::div(ir::log1p(-draw), ir::convert(ir::log1p(-chance), wide))) + 1.0;
}

// The range times a random fraction, rounded down, by long multiplication from the fraction's last digit. It
// has so many more bits than the range that no number is favoured to speak of.
Value randint(Generator& generator, const TensorType& type, int64_t low, int64_t high) {
  constexpr int kSpareBits = 27;
  constexpr uint64_t kDigitMask = (uint64_t{1} << kBitsPerDraw) - 1;
  Checker("randint", generator.builder())(low < high, "cannot draw from [{}, {})", low, high);
  const uint64_t range = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
  const auto carried = [](Value x) { return ir::binary(ir::kShiftRight, x, kBitsPerDraw); };
  Value offset = ir::constant(generator.builder(), {DType::i64, type.shape}, 0.0);
  for (int bits = 0; bits < static_cast<int>(std::bit_width(range)) + kSpareBits; bits += kBitsPerDraw) {
    const Value digit = random_digit(generator, type.shape);
    const Value lower = digit * static_cast<double>(range & kDigitMask);
    const Value carry = carried(lower + (offset & static_cast<double>(kDigitMask)));
    const Value upper = carry + digit * static_cast<double>(range >> kBitsPerDraw);
    offset = upper + carried(offset);
  }
  const Value number = ops::add(offset, low);
  if (!is_float(type.dtype)) return ir::convert(number, type.dtype);
  const Value real =
      ir::maximum(ir::convert(number, working_type(type.dtype)), representable(low, type.dtype, true));
  return ir::convert(ir::minimum(real, representable(high - 1, type.dtype, false)), type.dtype);
}

Value randperm(Generator& generator, int64_t n) {
  return ops::argsort(randint(generator, {DType::i64, {n}}, 0, int64_t{1} << 62), 0, false);
}

Value multinomial(Generator& generator, Value weights, int64_t samples, bool replacement) {
  weights = exactly(generator, weights);
  const Value is_finite = ir::lt(weights, std::numeric_limits<double>::infinity());
  ir::require(is_finite & ir::ge(weights, 0.0),
              "a weight of multinomial must be finite and at least 0, but is {}", weights);
  require_positive("the sum of multinomial's weights", ops::sum(weights, {.dim = {-1}}));
  // Each class waits an exponential time at the rate of its weight, and the first to arrive are drawn.
  if (!replacement || samples == 1) {
    return ops::topk(weights / exponential(generator, weights.type(), 1.0), samples, -1, true).indices;
  }
  const Value bounds = ops::unsqueeze(ops::cumsum(weights, -1), -2);
  Shape shape = weights.shape();
  shape.back() = samples;
  const Value draws =
      ops::unsqueeze(generator.rand_for(Distribution::categorical, {weights.dtype(), shape}), -1);
  const Value points = ops::mul(draws, ops::narrow(bounds, -1, -1, 1));
  return ops::sum(ops::le(bounds, points), {.dim = {-1}});
}

}  // namespace gradplan::ops

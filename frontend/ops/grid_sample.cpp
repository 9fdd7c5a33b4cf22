#include "frontend/ops/indexing.h"
#include "frontend/ops/resampling.h"
#include "ir/indexing.h"

namespace gradplan::ops {
namespace {

/// For each sample, one of the pixels that it reads.
struct Tap {
  Value position;
  Value inside;
  Value weight;
};

/// `x` folded back and forth into [low, low + span].
Value reflect(Value x, double low, double span) {
  if (span == 0) return ir::full_like(x, 0);
  const Value phase = ir::fmod(ir::abs(x - low), 2 * span);
  return ir::select(ir::lt(phase, span), phase, 2 * span - phase) + low;
}

/// A coordinate from -1 to 1, in pixels.
Value in_pixels(Value coordinate, double size, const GridOptions& options) {
  return options.align_corners ? (coordinate + 1.0) * ((size - 1) / 2)
                               : (coordinate + 1.0) * (size / 2) - 0.5;
}

/// Moves a place in the padding to the one that it shows.
Value unpad(Value x, double size, const GridOptions& options) {
  const double last = size - 1;
  if (options.padding == GridPadding::zeros) return x;
  if (options.padding == GridPadding::reflection)
    x = options.align_corners ? reflect(x, 0, last) : reflect(x, -0.5, size);
  // On the border itself there is no gradient.
  x = ir::select(ir::ge(x, last), last, x);
  return ir::select(ir::le(x, 0.0), 0.0, x);
}

std::vector<Tap> taps_along(Value coordinate, int64_t size, DType position_type, const GridOptions& options) {
  Value x = in_pixels(coordinate, static_cast<double>(size), options);
  const auto tap = [&](Value pixel, Value weight) {
    const Value not_negative = ir::ge(pixel, 0.0);
    const Value inside = not_negative & ir::lt(pixel, static_cast<double>(size));
    return Tap{ir::convert(pixel, position_type), inside, ir::select(inside, weight, 0.0)};
  };
  if (options.mode == GridMode::cubic) {
    const Value below = ir::floor(x);
    std::vector<Tap> taps;
    for (const double offset : {-1, 0, 1, 2}) {
      const Value pixel = below + offset;
      const Value weight =
          cubic_weight(offset > 0 ? pixel - x : x - pixel, offset == 0 || offset == 1, kCubicSlope);
      taps.push_back(tap(unpad(pixel, static_cast<double>(size), options), weight));
    }
    return taps;
  }
  x = unpad(x, static_cast<double>(size), options);
  if (options.mode == GridMode::nearest) return {tap(ops::round(x), ir::full_like(x, 1))};
  const Value below = ir::floor(x);
  const Value fraction = x - below;
  const Tap first = tap(below, 1.0 - fraction);
  return {first, tap(below + 1.0, fraction)};
}

/// Each of `outer` with each of `inner`, which are along an axis of this size.
std::vector<Tap> combinations(const std::vector<Tap>& outer, const std::vector<Tap>& inner, int64_t size) {
  std::vector<Tap> taps;
  for (const Tap& a : outer) {
    for (const Tap& b : inner)
      taps.push_back(
          {a.position * static_cast<double>(size) + b.position, a.inside & b.inside, a.weight * b.weight});
  }
  return taps;
}

}  // namespace

Value grid_sample(Value x, Value grid, const GridOptions& options) {
  const Checker check("grid_sample", x);
  check.floating(x);
  const int64_t spatial = x.rank() - 2;
  check(spatial == 2 || spatial == 3, "the input needs 4 or 5 axes, but is {}", to_string(x.type()));
  const int64_t batch = x.shape()[0];
  const int64_t channels = x.shape()[1];
  check(grid.dtype() == x.dtype() && grid.rank() == x.rank() && grid.shape()[0] == batch &&
            grid.shape().back() == spatial,
        "the grid {} must have the dtype, rank and batch of the input {}, and {} coordinates",
        to_string(grid.type()), to_string(x.type()), spatial);
  const Value pixels = ops::flatten(x, 2, -1);
  const Value points = ops::reshape(grid, {batch, -1, spatial});
  std::vector<Tap> taps;
  for (int64_t i = 0; i < spatial; ++i) {
    const int64_t size = x.shape()[2 + i];
    // The grid lists the innermost axis first.
    const std::vector<Tap> along = taps_along(ops::select(points, 2, spatial - 1 - i), size,
                                              ir::position_type(pixels.shape()[2]), options);
    taps = i == 0 ? along : combinations(taps, along, size);
  }

  // One gather for all taps makes the gradient one scatter.
  Values positions;
  Values weights;
  for (const Tap& tap : taps) {
    positions.push_back(ir::select(tap.inside, tap.position, -1.0));
    weights.push_back(tap.weight);
  }
  const Shape by_tap{batch, channels, std::ssize(taps), points.shape()[1]};
  const Value index = ir::spread(ir::concat(positions, 1), {batch, channels, by_tap[2] * by_tap[3]}, {1});
  const Value samples = ir::reshape(ir::gather(pixels, index, 2), by_tap);
  Shape shape{batch, channels};
  shape.insert(shape.end(), grid.shape().begin() + 1, grid.shape().end() - 1);
  return ir::reshape(ir::reduce_sum(samples * ir::spread(ops::stack(weights, 1), by_tap, {1}), {2}), shape);
}

}  // namespace gradplan::ops

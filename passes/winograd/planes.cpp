#include "passes/winograd/planes.h"

#include "ir/indexing.h"
#include "ir/regions.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// A thinner slab would mostly transform the planes beyond its ends.
constexpr int64_t kMinSlabDepth = 4;

/// [batch * depth, channels, height, width]
Value as_planes(Value volume) {
  const Shape& shape = volume.shape();
  return reshape(transpose(volume, {0, 2, 1, 3, 4}), {shape[0] * shape[2], shape[1], shape[3], shape[4]});
}

/// Those of the first axis at `places`, or zeros for -1.
Value take(Value x, Value places) {
  Shape shape = x.shape();
  shape[0] = places.type().elements();
  return gather(x, broadcast(reshape(places, {shape[0]}), shape, {0}), 0);
}

}  // namespace

bool ByPlanes::takes(const Op& op) {
  if (op.def->kind != OpKind::contraction || op.is(kDot) || op.type().rank() != 5) return false;
  const ConvGeometry geometry = conv_geometry(op);
  return geometry.stride == Ints(3, 1) && geometry.dilation == Ints(3, 1) && geometry.groups == 1;
}

ByPlanes::ByPlanes(const Op& op, const Values& operands)
    : op_(op),
      operands_(operands),
      sums_(op.is(kConvWeightGrad)),
      batch_(operands[0].shape()[0]),
      depth_((sums_ ? operands[1].type() : op.type()).shape[2]),
      taps_((sums_ ? op.type() : operands[1].type()).shape[2]) {}

bool ByPlanes::allows(int64_t trips) const {
  const int64_t each = planes() / trips;
  return planes() % trips == 0 && (each % depth_ == 0 || (depth_ % each == 0 && each >= kMinSlabDepth));
}

Slabs ByPlanes::slabs(int64_t trips) const {
  const int64_t depth = std::min(planes() / trips, depth_);
  return {planes() / trips / depth, depth, taps_};
}

/// [slabs of all trips, planes]: those of the first operand that each slab needs, with -1 for padding.
Value ByPlanes::sources(const Slabs& slabs) const {
  const Shape shape{batch_, depth_ / slabs.depth, slabs.depth + taps_ - 1};
  const auto position = [&](int64_t axis) { return iota(operands_[0].builder(), {DType::i64, shape}, axis); };
  const auto depth = static_cast<double>(operands_[0].shape()[2]);
  const int64_t padding = conv_geometry(op_).padding[0];
  const Value first = position(1) * static_cast<double>(slabs.depth);
  const Value level =
      first + position(2) - static_cast<double>(op_.is(kConvInputGrad) ? taps_ - 1 - padding : padding);
  const Value is_below = lt(level, depth);
  const Value is_inside = is_below & ge(level, 0.0);
  return reshape(select(is_inside, position(0) * depth + level, -1.0), {shape[0] * shape[1], shape[2]});
}

/// With its taps in depth among the channels that are summed over, in the order of the planes that they meet.
Value ByPlanes::weight() const {
  const Shape& shape = operands_[1].shape();
  if (op_.is(kConv))
    return reshape(transpose(operands_[1], {0, 2, 1, 3, 4}),
                   {shape[0], taps_ * shape[1], shape[3], shape[4]});
  const Value falling =
      static_cast<double>(taps_ - 1) - iota(operands_[1].builder(), {DType::i64, {taps_}}, 0);
  return reshape(take(transpose(operands_[1], {2, 0, 1, 3, 4}), falling),
                 {taps_ * shape[0], shape[1], shape[3], shape[4]});
}

const Op& ByPlanes::sample(int64_t trips) const {
  const auto like_planes = [&](Value x, int64_t taps) {
    const Shape& shape = x.shape();
    return constant(x.builder(), {x.dtype(), {planes() / trips, taps * shape[1], shape[3], shape[4]}}, 0.0);
  };
  Attributes attributes = op_.attributes;
  for (const char* name : {"stride", "dilation", "padding"})
    attributes.set(name, Ints(op_.attributes.ints(name).begin() + 1, op_.attributes.ints(name).end()));
  const Shape& whole = op_.type().shape;
  const Shape result{sums_ ? whole[0] : planes() / trips, sums_ ? taps_ * whole[1] : whole[1], whole[3],
                     whole[4]};
  const Value image = like_planes(operands_[0], taps_);
  const Value other = sums_ ? like_planes(operands_[1], 1) : weight();
  return apply(*op_.def, {image, other}, attributes, TensorType{op_.type().dtype, result}).op();
}

Value ByPlanes::build(int64_t trips, int64_t side) const {
  Builder& builder = operands_[0].builder();
  const Op& planar = sample(trips);
  const TiledCorrelation tiled(planar, side, slabs(trips));
  const Value image = as_planes(operands_[0]);
  const Value other = sums_           ? as_planes(operands_[1])
                      : op_.is(kConv) ? tiled.transform_weight(planar.operands[1])
                                      : tiled.transform_flipped_weight(planar.operands[1]);
  const auto convolve = [&](Value places, Value second) {
    const Value transformed = tiled.transform_image(take(image, places));
    return sums_ ? tiled.weight_gradient(transformed, second) : tiled.correlate(transformed, second);
  };
  const Value table = sources(slabs(trips));
  Value result;
  if (trips == 1) {
    result = convolve(table, other);
  } else if (sums_) {
    result = chunked(builder, trips, {constant(builder, planar.type(), 0.0)}, {table, other}, {0, 0},
                     [&](const Values& in) { return Values{in[0] + convolve(in[1], in[2])}; })[0];
  } else {
    result = chunked(builder, trips, {}, {table}, {0, 0},
                     [&](const Values& in) { return Values{convolve(in[0], other)}; })[0];
  }
  const Shape& shape = op_.type().shape;
  return transpose(reshape(result, {shape[0], shape[2], shape[1], shape[3], shape[4]}), {0, 2, 1, 3, 4});
}

}  // namespace gradplan::passes

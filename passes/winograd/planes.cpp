#include "passes/winograd/planes.h"

#include "ir/indexing.h"
#include "ir/regions.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// [batch * depth, channels, height, width]
Value as_planes(Value volume) {
  const Shape& shape = volume.shape();
  return reshape(transpose(volume, {0, 2, 1, 3, 4}), {shape[0] * shape[2], shape[1], shape[3], shape[4]});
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

/// [planes, taps]: which plane of the first operand each tap meets, or -1 for padding.
Value ByPlanes::sources() const {
  const auto position = [&](int64_t axis) {
    return iota(operands_[0].builder(), {DType::i64, {batch_, depth_, taps_}}, axis);
  };
  const auto depth = static_cast<double>(operands_[0].shape()[2]);
  const Value shift = position(2) - static_cast<double>(conv_geometry(op_).padding[0]);
  const Value level = op_.is(kConvInputGrad) ? position(1) - shift : position(1) + shift;
  const Value is_below = lt(level, depth);
  const Value is_inside = is_below & ge(level, 0.0);
  return reshape(select(is_inside, position(0) * depth + level, -1.0), {planes(), taps_});
}

/// With its taps in depth among the channels that are summed over.
Value ByPlanes::weight() const {
  const Shape& shape = operands_[1].shape();
  if (op_.is(kConv))
    return reshape(transpose(operands_[1], {0, 2, 1, 3, 4}),
                   {shape[0], taps_ * shape[1], shape[3], shape[4]});
  return reshape(transpose(operands_[1], {2, 0, 1, 3, 4}), {taps_ * shape[0], shape[1], shape[3], shape[4]});
}

Value ByPlanes::convolve(Value image, Value sources, Value other) const {
  const int64_t count = sources.shape()[0];
  Shape shape = image.shape();
  shape[0] = count * taps_;
  image = gather(image, broadcast(reshape(sources, {shape[0]}), shape, {0}), 0);
  image = reshape(image, {count, taps_ * shape[1], shape[2], shape[3]});
  Attributes attributes = op_.attributes;
  for (const char* name : {"stride", "dilation", "padding"})
    attributes.set(name, Ints(op_.attributes.ints(name).begin() + 1, op_.attributes.ints(name).end()));
  const Shape& whole = op_.type().shape;
  const Shape result{sums_ ? whole[0] : count, sums_ ? taps_ * whole[1] : whole[1], whole[3], whole[4]};
  const Value planar = apply(*op_.def, {image, other}, attributes, TensorType{op_.type().dtype, result});
  planar->is_recomputed = op_.result()->is_recomputed;
  return planar;
}

const Op& ByPlanes::sample(int64_t trips) const {
  const auto part = [&](Value whole) { return slice_axis(whole, 0, 0, planes() / trips); };
  const Value image = as_planes(operands_[0]);
  const Value other = sums_ ? part(as_planes(operands_[1])) : weight();
  return convolve(image, part(sources()), other).op();
}

Value ByPlanes::build(int64_t trips) const {
  Builder& builder = operands_[0].builder();
  const Shape& shape = op_.type().shape;
  const Value image = as_planes(operands_[0]);
  const Value other = sums_ ? as_planes(operands_[1]) : weight();
  const Value table = sources();
  Value result;
  if (trips == 1) {
    result = convolve(image, table, other);
  } else if (sums_) {
    const Value zeros =
        constant(builder, {other.dtype(), {shape[0], taps_ * shape[1], shape[3], shape[4]}}, 0.0);
    result = chunked(builder, trips, {zeros}, {table, other}, {0, 0},
                     [&](const Values& in) { return Values{in[0] + convolve(image, in[1], in[2])}; })[0];
  } else {
    result = chunked(builder, trips, {}, {table}, {0, 0},
                     [&](const Values& in) { return Values{convolve(image, in[0], other)}; })[0];
  }
  return transpose(reshape(result, {shape[0], shape[2], shape[1], shape[3], shape[4]}), {0, 2, 1, 3, 4});
}

}  // namespace gradplan::passes

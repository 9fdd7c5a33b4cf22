#include "passes/lower/strided_convolution.h"

#include <algorithm>
#include <numeric>

#include "ir/axes.h"
#include "ir/mix.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// Each phase is a kernel of its own.
constexpr int64_t kMaxPhases = 16;

/// `size` positions of an axis from `start` on, with zeros for those that `x` lacks.
Value take_range(Value x, int64_t axis, int64_t start, int64_t size) {
  const int64_t first = std::max<int64_t>(start, 0);
  const int64_t stop = std::min(start + size, x.shape()[axis]);
  Shape shape = x.shape();
  shape[axis] = size;
  if (first >= stop) return constant(x.builder(), {x.dtype(), shape}, 0.0);
  const Ints none(x.rank(), 0);
  Ints low = none;
  Ints high = none;
  low[axis] = first - start;
  high[axis] = start + size - stop;
  return pad(slice_axis(x, axis, first, stop), low, high, none);
}

/// Every window's share of the gradient: [batch, channels, positions..., taps in reverse...]. It is a
/// pointwise convolution, and not a `dot`, so that it keeps the precision of convolutions.
Value shares_of_windows(Value dy, Value weight, int64_t groups) {
  const int64_t spatial = dy.rank() - 2;
  Shape by_group = weight.shape();
  by_group[0] /= groups;
  by_group.insert(by_group.begin(), groups);
  Ints outputs_last{0, 2};
  Shape shares{dy.shape()[0], groups * by_group[2]};
  for (int64_t axis = 2 + spatial; axis > 2; --axis) {
    outputs_last.push_back(axis);
    shares.push_back(by_group[axis]);
  }
  outputs_last.push_back(1);
  Shape pointwise(dy.rank(), 1);
  pointwise[0] = weight.type().elements() / by_group[1];
  pointwise[1] = by_group[1];
  Shape flat = dy.shape();
  flat[1] = pointwise[0];
  const Value taps = reshape(transpose(reshape(weight, by_group), outputs_last), pointwise);
  const Value y = conv(dy, taps, {Ints(spatial, 1), Ints(spatial, 1), Ints(spatial, 0), groups}, flat);
  shares.insert(shares.end(), dy.shape().begin() + 2, dy.shape().end());
  Ints taps_last = axis_range(0, std::ssize(shares));
  std::rotate(taps_last.begin() + 2, taps_last.begin() + 2 + spatial, taps_last.end());
  return transpose(reshape(y, shares), taps_last);
}

/// One product gives every window's share of the gradient, and the windows are then added into place.
Value sum_of_windows(const Op& op) {
  const ConvGeometry geometry = conv_geometry(op);
  const auto spatial = std::ssize(geometry.stride);
  // A window_sum takes the last axis, so the first axis to be summed has its taps there.
  Value x = shares_of_windows(op.operands[0], op.operands[1], geometry.groups);
  for (int64_t i = 0; i < spatial; ++i) {
    const int64_t axis = 2 + i;
    const int64_t size = x.shape().back();
    TensorType type{x.dtype(), {x.shape().begin(), x.shape().end() - 1}};
    type.shape[axis] = (type.shape[axis] - 1) * geometry.stride[i] + (size - 1) * geometry.dilation[i] + 1;
    x = apply(
        kWindowSum, {x},
        {{"axis", axis}, {"size", size}, {"stride", geometry.stride[i]}, {"dilation", geometry.dilation[i]}},
        type);
    x = take_range(x, axis, geometry.padding[i], op.type().shape[2 + i]);
  }
  return x;
}

int64_t count_phases(const Op& op) {
  int64_t phases = 1;
  const Ints& strides = op.attributes.ints("stride");
  for (size_t i = 0; i < strides.size(); ++i) phases *= std::min(strides[i], op.type().shape[2 + i]);
  return phases;
}

/// The gradient at the input positions phase, phase + stride, ... of one spatial axis.
Value phase_of(const Op& op, Value weight, size_t spatial, int64_t phase, const Shape& shape) {
  const int64_t axis = 2 + static_cast<int64_t>(spatial);
  ConvGeometry geometry = conv_geometry(op);
  const int64_t stride = geometry.stride[spatial];
  const int64_t dilation = geometry.dilation[spatial];
  const int64_t common = std::gcd(stride, dilation);
  for (int64_t tap = 0; tap < weight.shape()[axis]; ++tap) {
    const int64_t offset = phase + geometry.padding[spatial] - tap * dilation;
    if (offset % stride != 0) continue;
    geometry.stride[spatial] = 1;
    geometry.dilation[spatial] = dilation / common;
    geometry.padding[spatial] = offset / stride;
    const Value taps = slice_axis(weight, axis, tap, weight.shape()[axis], stride / common);
    Attributes attributes = op.attributes;
    attributes.set("stride", geometry.stride);
    attributes.set("dilation", geometry.dilation);
    attributes.set("padding", geometry.padding);
    return apply(kConvInputGrad, {op.operands[0], taps}, attributes, TensorType{taps.dtype(), shape});
  }
  return constant(weight.builder(), {weight.dtype(), shape}, 0.0);
}

}  // namespace

Value with_channels_innermost(Value weight) {
  constexpr int64_t kMinChannels = 8;
  if (is_view_of_copy(weight) || weight.shape()[1] < kMinChannels ||
      weight.type().elements() == weight.shape()[0] * weight.shape()[1])
    return weight;
  Ints order = other_axes(weight.rank(), {1});
  order.push_back(1);
  return transpose(mix(transpose(weight, order)), inverse_permutation(order));
}

Value remove_stride(const Op& input_grad) {
  const Ints& strides = input_grad.attributes.ints("stride");
  const auto strided = std::ranges::find_if(strides, [](int64_t stride) { return stride > 1; });
  if (strided == strides.end()) return {};
  if (count_phases(input_grad) > kMaxPhases) return sum_of_windows(input_grad);
  const size_t spatial = strided - strides.begin();
  const int64_t axis = 2 + static_cast<int64_t>(spatial);
  const int64_t size = input_grad.type().shape[axis];
  const int64_t phases = std::min(*strided, size);

  Shape shape = input_grad.type().shape;
  shape[axis] = ceil_div(size, *strided);
  Shape with_phase = shape;
  with_phase.insert(with_phase.begin() + axis + 1, 1);
  // Every phase picks its taps from the weight, and wants whole vectors of input channels.
  const Value weight = with_channels_innermost(input_grad.operands[1]);
  Values parts;
  for (int64_t phase = 0; phase < phases; ++phase) {
    parts.push_back(reshape(phase_of(input_grad, weight, spatial, phase, shape), with_phase));
  }
  shape[axis] *= phases;
  return slice_axis(reshape(concat(parts, axis + 1), shape), axis, 0, size);
}

}  // namespace gradplan::passes

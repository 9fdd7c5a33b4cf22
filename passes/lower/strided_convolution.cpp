#include "passes/lower/strided_convolution.h"

#include <algorithm>
#include <numeric>

#include "ir/ops.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// The gradient at the input positions phase, phase + stride, ... of one spatial axis.
Value phase_of(const Op& op, size_t spatial, int64_t phase, const Shape& shape) {
  const Value weight = op.operands[1];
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
    return conv_input_grad(op.operands[0], taps, geometry, shape);
  }
  return constant(weight.builder(), {weight.dtype(), shape}, 0.0);
}

}  // namespace

Value split_into_phases(const Op& input_grad) {
  const Ints& strides = input_grad.attributes.ints("stride");
  const auto strided = std::ranges::find_if(strides, [](int64_t stride) { return stride > 1; });
  if (strided == strides.end()) return {};
  const size_t spatial = strided - strides.begin();
  const int64_t axis = 2 + static_cast<int64_t>(spatial);
  const int64_t size = input_grad.type().shape[axis];
  const int64_t phases = std::min(*strided, size);

  Shape shape = input_grad.type().shape;
  shape[axis] = ceil_div(size, *strided);
  Shape with_phase = shape;
  with_phase.insert(with_phase.begin() + axis + 1, 1);
  Values parts;
  for (int64_t phase = 0; phase < phases; ++phase) {
    parts.push_back(reshape(phase_of(input_grad, spatial, phase, shape), with_phase));
  }
  shape[axis] *= phases;
  return slice_axis(reshape(concat(parts, axis + 1), shape), axis, 0, size);
}

}  // namespace gradplan::passes

// The three convolutions are one trilinear form, sum(x * weight * y), differentiated by each of its tensors.

#include <array>

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

using Role = size_t;
constexpr Role kX = 0;
constexpr Role kWeight = 1;
constexpr Role kY = 2;
/// The roles of an op's two operands and of its result.
using Roles = std::array<Role, 3>;

std::array<Shape, 3> shapes_by_role(const Op& op, const Roles& roles) {
  std::array<Shape, 3> shapes;
  shapes[roles[0]] = op.operands[0].shape();
  shapes[roles[1]] = op.operands[1].shape();
  shapes[roles[2]] = op.type().shape;
  return shapes;
}

Types infer_convolution(const Op& op, const Roles& roles) {
  expect_float(op, op.operands[0]);
  expect_same_type(op, {op.operands[0].dtype(), {}}, {op.operands[1].dtype(), {}});
  const auto [x, weight, y] = shapes_by_role(op, roles);
  const int64_t spatial = std::ssize(x) - 2;
  const int64_t groups = expect_size(op, "groups", 1);
  const bool fits = spatial >= 1 && spatial <= 3 && weight.size() == x.size() && y.size() == x.size() &&
                    x[0] == y[0] && weight[0] == y[1] && y[1] % groups == 0 && x[1] % groups == 0 &&
                    x[1] / groups == weight[1];
  expect(fits, op, "the input {}, the weight {} and the output {} do not fit together in {} group(s)",
         to_string(x), to_string(weight), to_string(y), groups);
  expect_flag(op, "winograd");
  const Ints& stride = expect_sizes(op, "stride", spatial, 1);
  const Ints& dilation = expect_sizes(op, "dilation", spatial, 1);
  expect_sizes(op, "padding", spatial, -kMaxElements);
  for (int64_t i = 0; i < spatial; ++i) {
    checked_span(op, y[2 + i], stride[i]);
    checked_span(op, weight[2 + i], dilation[i]);
  }
  return {{op.operands[0].dtype(), op.type().shape}};
}

Tensor evaluate_convolution(const Op& op, Tensors in, const Roles& roles) {
  const std::array<Shape, 3> shapes = shapes_by_role(op, roles);
  const ConvGeometry geometry = conv_geometry(op);
  const Shape per_output(shapes[kWeight].begin() + 1, shapes[kWeight].end());
  const int64_t outputs_per_group = shapes[kY][1] / geometry.groups;
  Tensor result(op.type());
  std::array<Ints, 3> at = shapes;
  for_each_index(shapes[kY], [&](const Ints& y) {
    at[kY] = y;
    at[kX][0] = y[0];
    at[kWeight][0] = y[1];
    for_each_index(per_output, [&](const Ints& tap) {
      std::ranges::copy(tap, at[kWeight].begin() + 1);
      at[kX][1] = y[1] / outputs_per_group * per_output[0] + tap[0];
      for (size_t i = 0; i + 2 < y.size(); ++i) {
        at[kX][2 + i] =
            y[2 + i] * geometry.stride[i] + tap[1 + i] * geometry.dilation[i] - geometry.padding[i];
        if (at[kX][2 + i] < 0 || at[kX][2 + i] >= shapes[kX][2 + i]) return;
      }
      result.at(at[roles[2]]).real += in[0]->at(at[roles[0]]).real * in[1]->at(at[roles[1]]).real;
    });
  });
  return result;
}

Value transpose_convolution(const Op& op, size_t index, Value cotangent, const Roles& roles) {
  std::array<Value, 3> values;
  values[roles[1 - index]] = op.operands[1 - index];
  values[roles[2]] = cotangent;
  const auto like_op = [&](const OpDef& def, Role a, Role b) {
    return apply(def, {values[a], values[b]}, op.attributes, op.operands[index].type());
  };
  if (roles[index] == kX) return like_op(kConvInputGrad, kY, kWeight);
  if (roles[index] == kWeight) return like_op(kConvWeightGrad, kX, kY);
  return like_op(kConv, kX, kWeight);
}

AxisLinks convolution_axes(const Op& op, const Roles& roles) {
  const auto [x, weight, y] = shapes_by_role(op, roles);
  const ConvGeometry geometry = conv_geometry(op);
  AxisLinks links;
  // Takes the axes of x, the weight and y.
  const auto link = [&](bool mixes, std::array<int64_t, 3> axes, int64_t groups = 1) {
    using enum AxisLink::Kind;
    const int64_t result_axis = axes[roles[2]];
    const AxisLink::Kind kind = mixes ? mixed : result_axis == kNoAxis ? reduced : kept;
    links.push_back({kind, result_axis, {axes[roles[0]], axes[roles[1]]}, groups});
  };
  link(false, {0, kNoAxis, 0});
  link(true, {1, 0, 1}, geometry.groups);
  link(true, {kNoAxis, 1, kNoAxis});
  for (int64_t axis = 2; axis < std::ssize(x); ++axis) {
    const bool is_pointwise = weight[axis] == 1 && geometry.stride[axis - 2] == 1 &&
                              geometry.padding[axis - 2] == 0 && x[axis] == y[axis];
    link(!is_pointwise, {axis, is_pointwise ? kNoAxis : axis, axis});
  }
  return links;
}

Cost convolution_cost(const Op& op) {
  const auto channels = static_cast<double>(op.type().shape[op.is(kConvWeightGrad) ? 0 : 1]);
  const double terms = static_cast<double>(op.operands[1].type().elements()) / channels;
  return {.multiply_adds = static_cast<double>(op.type().elements()) * terms};
}

OpDef convolution(std::string_view name, Roles roles) {
  return {
      .name = name,
      .kind = OpKind::contraction,
      .operands = 2,
      .attributes = {{"stride", AttributeKind::ints},
                     {"dilation", AttributeKind::ints},
                     {"padding", AttributeKind::ints},
                     {"groups", AttributeKind::integer},
                     {"winograd", AttributeKind::integer}},
      .declares_type = true,
      .infer = [roles](const Op& op) { return infer_convolution(op, roles); },
      .evaluate = [roles](const Op& op, Tensors in) { return evaluate_convolution(op, in, roles); },
      .jvp = bilinear_jvp,
      .transpose = [roles](const Op& op, size_t index,
                           Value cotangent) { return transpose_convolution(op, index, cotangent, roles); },
      .axes = [roles](const Op& op) { return convolution_axes(op, roles); },
      .cost = convolution_cost};
}

Value build(const OpDef& def, Value a, Value b, const ConvGeometry& geometry, const Shape& shape) {
  return apply(def, {a, b},
               {{"stride", geometry.stride},
                {"dilation", geometry.dilation},
                {"padding", geometry.padding},
                {"groups", geometry.groups},
                {"winograd", int64_t{0}}},
               TensorType{a.dtype(), shape});
}

}  // namespace

const OpDef kConv = convolution("conv", {kX, kWeight, kY});
const OpDef kConvInputGrad = convolution("conv_input_grad", {kY, kWeight, kX});
const OpDef kConvWeightGrad = convolution("conv_weight_grad", {kX, kY, kWeight});

ConvGeometry conv_geometry(const Op& op) {
  const Attributes& given = op.attributes;
  return {given.ints("stride"), given.ints("dilation"), given.ints("padding"), given.integer("groups")};
}

Value conv(Value x, Value weight, const ConvGeometry& geometry, const Shape& y_shape) {
  return build(kConv, x, weight, geometry, y_shape);
}

Value conv_input_grad(Value dy, Value weight, const ConvGeometry& geometry, const Shape& x_shape) {
  return build(kConvInputGrad, dy, weight, geometry, x_shape);
}

Value conv_weight_grad(Value x, Value dy, const ConvGeometry& geometry, const Shape& weight_shape) {
  return build(kConvWeightGrad, x, dy, geometry, weight_shape);
}

}  // namespace gradplan::ir

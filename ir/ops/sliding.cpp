// Linear maps along one axis.

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

/// The type of the windows of `x`.
TensorType windows_type(const Op& op, TensorType x) {
  const int64_t axis = expect_axis(op, x.rank());
  const int64_t size = expect_size(op, "size", 1);
  const int64_t span = checked_span(op, size, expect_size(op, "dilation", 1));
  expect(span <= x.shape[axis], op, "a window that spans {} does not fit in axis {} of size {}", span, axis,
         x.shape[axis]);
  x.shape[axis] = (x.shape[axis] - span) / expect_size(op, "stride", 1) + 1;
  x.shape.push_back(size);
  return x;
}

/// The element that a window's tap shows.
Ints source_of(const Op& op, Ints at) {
  int64_t& position = at[op.attributes.integer("axis")];
  position = position * op.attributes.integer("stride") + at.back() * op.attributes.integer("dilation");
  at.pop_back();
  return at;
}

std::vector<AttributeSpec> window_attributes() {
  return {{"axis", AttributeKind::integer},
          {"size", AttributeKind::integer},
          {"stride", AttributeKind::integer},
          {"dilation", AttributeKind::integer}};
}

AxisLinks window_axes(const Op& op) {
  AxisLinks links = mixes_its_axis(op);
  const int64_t taps = std::ssize(links);
  links.push_back(op.is(kWindow) ? AxisLink{AxisLink::Kind::mixed, taps, {kNoAxis}}
                                 : AxisLink{AxisLink::Kind::mixed, kNoAxis, {taps}});
  return links;
}

Types infer_resample(const Op& op) {
  expect_float(op, op.operands[0]);
  TensorType type = op.operands[0].type();
  const int64_t axis = expect_axis(op, type.rank());
  const Ints& starts = op.attributes.ints("starts");
  const Ints& indices = op.attributes.ints("indices");
  expect(starts.size() > 1 && starts.front() == 0 && std::ranges::is_sorted(starts) &&
             starts.back() == std::ssize(indices) && indices.size() == op.attributes.reals("weights").size(),
         op, "'starts' must ascend from 0 to the number of indices, and each index needs a weight");
  for (const int64_t index : indices) {
    expect(index >= 0 && index < type.shape[axis], op, "index {} is outside an axis of size {}", index,
           type.shape[axis]);
  }
  type.shape[axis] = std::ssize(starts) - 1;
  return {type};
}

Tensor evaluate_resample(const Op& op, Tensors in) {
  const int64_t axis = op.attributes.integer("axis");
  const Ints& starts = op.attributes.ints("starts");
  const Ints& indices = op.attributes.ints("indices");
  const Reals& weights = op.attributes.reals("weights");
  return generate(op.type(), [&](Ints at) {
    const int64_t row = at[axis];
    Scalar sum;
    for (int64_t entry = starts[row]; entry < starts[row + 1]; ++entry) {
      at[axis] = indices[entry];
      sum.real += in[0]->at(at).real * weights[entry];
    }
    return sum;
  });
}

Value transpose_resample(const Op& op, size_t /*index*/, Value cotangent) {
  const int64_t axis = op.attributes.integer("axis");
  const Ints& starts = op.attributes.ints("starts");
  const Ints& indices = op.attributes.ints("indices");
  const Reals& weights = op.attributes.reals("weights");
  ResampleTable table{Ints(op.operands[0].shape()[axis] + 1, 0), Ints(indices.size()), Reals(indices.size())};
  for (const int64_t index : indices) ++table.starts[index + 1];
  std::partial_sum(table.starts.begin(), table.starts.end(), table.starts.begin());
  Ints next = table.starts;
  for (int64_t row = 0; row + 1 < std::ssize(starts); ++row) {
    for (int64_t entry = starts[row]; entry < starts[row + 1]; ++entry) {
      const int64_t place = next[indices[entry]]++;
      table.indices[place] = row;
      table.weights[place] = weights[entry];
    }
  }
  return resample(cotangent, axis, table);
}

}  // namespace

const OpDef kWindow{.name = "window",
                    .kind = OpKind::movement,
                    .attributes = window_attributes(),
                    .infer = [](const Op& op) { return Types{windows_type(op, op.operands[0].type())}; },
                    .evaluate =
                        [](const Op& op, Tensors in) {
                          return generate(op.type(),
                                          [&](const Ints& at) { return in[0]->at(source_of(op, at)); });
                        },
                    .jvp = linear_jvp,
                    .transpose =
                        [](const Op& op, size_t, Value cotangent) {
                          return apply(kWindowSum, {cotangent}, op.attributes, op.operands[0].type());
                        },
                    .axes = window_axes,
                    .cost = operations(0)};

const OpDef kWindowSum{
    .name = "window_sum",
    .kind = OpKind::reduction,
    .attributes = window_attributes(),
    .declares_type = true,
    .infer =
        [](const Op& op) {
          expect_float(op, op.operands[0]);
          expect_same_type(op, op.operands[0].type(), windows_type(op, op.type()));
          return Types{op.type()};
        },
    .evaluate =
        [](const Op& op, Tensors in) {
          Tensor result(op.type());
          for_each_index(in[0]->type.shape,
                         [&](const Ints& at) { result.at(source_of(op, at)).real += in[0]->at(at).real; });
          return result;
        },
    .jvp = linear_jvp,
    .transpose = [](const Op& op, size_t,
                    Value cotangent) { return apply(kWindow, {cotangent}, op.attributes); },
    .axes = window_axes,
    .cost = operations(1)};

const OpDef kResample{.name = "resample",
                      .kind = OpKind::reduction,
                      .attributes = {{"axis", AttributeKind::integer},
                                     {"starts", AttributeKind::ints},
                                     {"indices", AttributeKind::ints},
                                     {"weights", AttributeKind::reals}},
                      .infer = infer_resample,
                      .evaluate = evaluate_resample,
                      .jvp = linear_jvp,
                      .transpose = transpose_resample,
                      .axes = mixes_its_axis,
                      .cost = operations(1)};

Value window(Value x, int64_t axis, int64_t size, int64_t stride, int64_t dilation) {
  return apply(kWindow, {x}, {{"axis", axis}, {"size", size}, {"stride", stride}, {"dilation", dilation}});
}

Value resample(Value x, int64_t axis, const ResampleTable& table) {
  return apply(
      kResample, {x},
      {{"axis", axis}, {"starts", table.starts}, {"indices", table.indices}, {"weights", table.weights}});
}

}  // namespace gradplan::ir

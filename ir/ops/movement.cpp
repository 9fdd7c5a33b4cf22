#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

using enum AxisLink::Kind;

bool all_equal(const Ints& values, int64_t value) {
  return std::ranges::all_of(values, [&](int64_t each) { return each == value; });
}

Types infer_slice(const Op& op) {
  TensorType type = op.operands[0].type();
  const Ints& start = expect_sizes(op, "start", type.rank(), 0);
  const Ints& stop = expect_sizes(op, "stop", type.rank(), 1);
  const Ints& step = expect_sizes(op, "step", type.rank(), 1);
  for (int64_t axis = 0; axis < type.rank(); ++axis) {
    expect(start[axis] < stop[axis] && stop[axis] <= type.shape[axis], op,
           "{}:{} is empty or outside axis {} of size {}", start[axis], stop[axis], axis, type.shape[axis]);
    type.shape[axis] = ceil_div(stop[axis] - start[axis], step[axis]);
  }
  return {type};
}

Value transpose_slice(const Op& op, size_t /*index*/, Value cotangent) {
  const Ints& start = op.attributes.ints("start");
  const Ints& step = op.attributes.ints("step");
  Ints high;
  Ints interior;
  for (int64_t axis = 0; axis < cotangent.rank(); ++axis) {
    const int64_t last = start[axis] + (cotangent.shape()[axis] - 1) * step[axis];
    high.push_back(op.operands[0].shape()[axis] - 1 - last);
    interior.push_back(step[axis] - 1);
  }
  return pad(cotangent, start, high, interior);
}

Types infer_pad(const Op& op) {
  TensorType type = op.operands[0].type();
  const Ints& low = expect_sizes(op, "low", type.rank(), 0);
  const Ints& high = expect_sizes(op, "high", type.rank(), 0);
  const Ints& interior = expect_sizes(op, "interior", type.rank(), 0);
  for (int64_t axis = 0; axis < type.rank(); ++axis) {
    type.shape[axis] = low[axis] + checked_span(op, type.shape[axis], interior[axis] + 1) + high[axis];
  }
  return {type};
}

Tensor evaluate_pad(const Op& op, Tensors in) {
  const Ints& low = op.attributes.ints("low");
  const Ints& interior = op.attributes.ints("interior");
  Tensor result(op.type(), make_scalar(op.type().dtype, op.attributes.real("value")));
  for_each_index(in[0]->type.shape, [&](const Ints& from) {
    Ints to = from;
    for (size_t axis = 0; axis < to.size(); ++axis) to[axis] = low[axis] + from[axis] * (interior[axis] + 1);
    result.at(to) = in[0]->at(from);
  });
  return result;
}

Value transpose_pad(const Op& op, size_t /*index*/, Value cotangent) {
  Ints stop = cotangent.shape();
  Ints step = op.attributes.ints("interior");
  for (size_t axis = 0; axis < stop.size(); ++axis) {
    stop[axis] -= op.attributes.ints("high")[axis];
    ++step[axis];
  }
  return slice(cotangent, op.attributes.ints("low"), stop, step);
}

Types infer_concat(const Op& op) {
  expect(!op.operands.empty(), op, "needs an operand");
  TensorType type = op.operands[0].type();
  const int64_t axis = expect_axis(op, type.rank());
  const Ints others = other_axes(type.rank(), {axis});
  type.shape[axis] = 0;
  for (const Value part : op.operands) {
    const bool fits = part.dtype() == type.dtype && part.rank() == type.rank() &&
                      pick(part.shape(), others) == pick(type.shape, others);
    if (!fits) {
      expect(false, op, "{} and {} may differ only in axis {}", to_string(op.operands[0].type()),
             to_string(part.type()), axis);
    }
    type.shape[axis] = std::min(type.shape[axis] + part.shape()[axis], kMaxElements + 1);
  }
  return {type};
}

AxisLinks broadcast_axes(const Op& op) {
  AxisLinks links;
  for (int64_t axis = 0; axis < op.type().rank(); ++axis)
    links.push_back({kept, axis, {axis_or_none(op.attributes.ints("axes"), axis)}});
  return links;
}

AxisLinks transpose_axes(const Op& op) {
  AxisLinks links;
  for (const int64_t from : op.attributes.ints("permutation"))
    links.push_back({kept, std::ssize(links), {from}});
  return links;
}

Ints long_axes(const Shape& shape) {
  Ints axes = axis_range(0, std::ssize(shape));
  std::erase_if(axes, [&](int64_t axis) { return shape[axis] == 1; });
  return axes;
}

/// Pairs the shortest runs of axes that have equally many elements.
AxisLinks reshape_axes(const Op& op) {
  const Shape& from_shape = op.operands[0].shape();
  const Shape& to_shape = op.type().shape;
  const Ints from = long_axes(from_shape);
  const Ints to = long_axes(to_shape);
  AxisLinks links;
  for (size_t i = 0, j = 0; i < from.size(); ++i, ++j) {
    const size_t first_i = i;
    const size_t first_j = j;
    for (int64_t taken = from_shape[from[i]], made = to_shape[to[j]]; taken != made;) {
      if (taken < made) {
        taken *= from_shape[from[++i]];
      } else {
        made *= to_shape[to[++j]];
      }
    }
    const bool regroups = i > first_i || j > first_j;
    links.push_back({regroups ? outermost : kept, to[first_j], {from[first_i]}});
    for (size_t between = first_i + 1; between < i; ++between)
      links.push_back({mixed, kNoAxis, {from[between]}});
    for (size_t between = first_j + 1; between < j; ++between)
      links.push_back({mixed, to[between], {kNoAxis}});
    if (regroups) links.push_back({innermost, to[j], {from[i]}});
  }
  return links;
}

/// A slice or a pad leaves an axis alone unless it changes its size.
AxisLinks mixes_resized_axes(const Op& op) {
  Ints resized = axis_range(0, op.type().rank());
  std::erase_if(resized, [&](int64_t axis) { return op.type().shape[axis] == op.operands[0].shape()[axis]; });
  return aligned_axes(op, resized);
}

/// Each element tests and selects among all the parts.
Cost concat_cost(const Op& op) { return {.operations = 2.0 * static_cast<double>(op.operands.size()) - 1}; }

}  // namespace

const OpDef kBroadcast{
    .name = "broadcast",
    .kind = OpKind::movement,
    .attributes = {{"axes", AttributeKind::ints}},
    .declares_type = true,
    .infer =
        [](const Op& op) {
          const Ints& axes = expect_axes(op, op.type().rank());
          expect_same_type(op, op.operands[0].type(), {op.type().dtype, pick(op.type().shape, axes)});
          return Types{op.type()};
        },
    .evaluate =
        [](const Op& op, Tensors in) {
          const Ints& axes = op.attributes.ints("axes");
          return generate(op.type(), [&](const Ints& at) { return in[0]->at(pick(at, axes)); });
        },
    .jvp = linear_jvp,
    .transpose =
        [](const Op& op, size_t, Value cotangent) {
          return reduce_sum(cotangent, other_axes(cotangent.rank(), op.attributes.ints("axes")));
        },
    .axes = broadcast_axes,
    .cost = operations(0)};

const OpDef kReshape{.name = "reshape",
                     .kind = OpKind::movement,
                     .declares_type = true,
                     .infer =
                         [](const Op& op) {
                           const TensorType& from = op.operands[0].type();
                           if (from.elements() != op.type().elements()) {
                             expect(false, op, "{} has {} elements, but {} has {}", to_string(from.shape),
                                    from.elements(), to_string(op.type().shape), op.type().elements());
                           }
                           return Types{{from.dtype, op.type().shape}};
                         },
                     .evaluate =
                         [](const Op& op, Tensors in) {
                           Tensor result = *in[0];
                           result.type = op.type();
                           return result;
                         },
                     .jvp = linear_jvp,
                     .transpose = [](const Op& op, size_t,
                                     Value cotangent) { return reshape(cotangent, op.operands[0].shape()); },
                     .axes = reshape_axes,
                     .cost = operations(0)};

const OpDef kTranspose{
    .name = "transpose",
    .kind = OpKind::movement,
    .attributes = {{"permutation", AttributeKind::ints}},
    .infer =
        [](const Op& op) {
          const Value x = op.operands[0];
          const Ints& permutation = op.attributes.ints("permutation");
          expect(is_permutation(permutation, x.rank()), op, "{} is not a permutation of {} axes",
                 to_string(permutation), x.rank());
          return Types{{x.dtype(), pick(x.shape(), permutation)}};
        },
    .evaluate =
        [](const Op& op, Tensors in) {
          const Ints inverse = inverse_permutation(op.attributes.ints("permutation"));
          return generate(op.type(), [&](const Ints& at) { return in[0]->at(pick(at, inverse)); });
        },
    .jvp = linear_jvp,
    .transpose =
        [](const Op& op, size_t, Value cotangent) {
          return transpose(cotangent, inverse_permutation(op.attributes.ints("permutation")));
        },
    .axes = transpose_axes,
    .cost = operations(0)};

const OpDef kSlice{.name = "slice",
                   .kind = OpKind::movement,
                   .attributes = {{"start", AttributeKind::ints},
                                  {"stop", AttributeKind::ints},
                                  {"step", AttributeKind::ints}},
                   .infer = infer_slice,
                   .evaluate =
                       [](const Op& op, Tensors in) {
                         const Ints& start = op.attributes.ints("start");
                         const Ints& step = op.attributes.ints("step");
                         return generate(op.type(), [&](Ints at) {
                           for (size_t axis = 0; axis < at.size(); ++axis)
                             at[axis] = start[axis] + at[axis] * step[axis];
                           return in[0]->at(at);
                         });
                       },
                   .jvp = linear_jvp,
                   .transpose = transpose_slice,
                   .axes = mixes_resized_axes,
                   .cost = operations(0)};

const OpDef kPad{
    .name = "pad",
    .kind = OpKind::movement,
    .attributes = {{"low", AttributeKind::ints},
                   {"high", AttributeKind::ints},
                   {"interior", AttributeKind::ints},
                   {"value", AttributeKind::real}},
    .infer = infer_pad,
    .evaluate = evaluate_pad,
    .jvp =
        [](const Op& op, const Values& tangents) {
          const Attributes& given = op.attributes;
          return Values{pad(tangents[0], given.ints("low"), given.ints("high"), given.ints("interior"))};
        },
    .transpose = transpose_pad,
    .axes = mixes_resized_axes,
    .cost = operations(1)};

const OpDef kConcat{.name = "concat",
                    .kind = OpKind::movement,
                    .operands = kVariadic,
                    .attributes = {{"axis", AttributeKind::integer}},
                    .infer = infer_concat,
                    .evaluate =
                        [](const Op& op, Tensors in) {
                          const int64_t axis = op.attributes.integer("axis");
                          return generate(op.type(), [&](Ints at) {
                            size_t part = 0;
                            while (at[axis] >= in[part]->type.shape[axis])
                              at[axis] -= in[part++]->type.shape[axis];
                            return in[part]->at(at);
                          });
                        },
                    .jvp = linear_jvp,
                    .transpose =
                        [](const Op& op, size_t index, Value cotangent) {
                          const int64_t axis = op.attributes.integer("axis");
                          int64_t start = 0;
                          for (size_t i = 0; i < index; ++i) start += op.operands[i].shape()[axis];
                          return slice_axis(cotangent, axis, start, start + op.operands[index].shape()[axis]);
                        },
                    .axes = mixes_its_axis,
                    .cost = concat_cost};

Value broadcast(Value x, const Shape& shape, const Ints& axes) {
  if (x.shape() == shape && axes == axis_range(0, x.rank())) return x;
  return apply(kBroadcast, {x}, {{"axes", axes}}, TensorType{x.dtype(), shape});
}

Value spread(Value x, const Shape& shape, const Ints& reduced) {
  return broadcast(x, shape, other_axes(std::ssize(shape), reduced));
}

Value reshape(Value x, const Shape& shape) {
  return x.shape() == shape ? x : apply(kReshape, {x}, {}, TensorType{x.dtype(), shape});
}

Value transpose(Value x, const Ints& permutation) {
  return permutation == axis_range(0, x.rank()) ? x : apply(kTranspose, {x}, {{"permutation", permutation}});
}

Value slice(Value x, const Ints& start, const Ints& stop, const Ints& step) {
  if (stop == x.shape() && all_equal(start, 0) && all_equal(step, 1)) return x;
  return apply(kSlice, {x}, {{"start", start}, {"stop", stop}, {"step", step}});
}

Value slice_axis(Value x, int64_t axis, int64_t start, int64_t stop, int64_t step) {
  Ints starts(x.rank(), 0);
  Ints stops = x.shape();
  Ints steps(x.rank(), 1);
  starts.at(axis) = start;
  stops.at(axis) = stop;
  steps.at(axis) = step;
  return slice(x, starts, stops, steps);
}

Value pad(Value x, const Ints& low, const Ints& high, const Ints& interior, double value) {
  if (all_equal(low, 0) && all_equal(high, 0) && all_equal(interior, 0)) return x;
  return apply(kPad, {x}, {{"low", low}, {"high", high}, {"interior", interior}, {"value", value}});
}

Value concat(const Values& parts, int64_t axis) {
  return parts.size() == 1 ? parts[0] : apply(kConcat, parts, {{"axis", axis}});
}

}  // namespace gradplan::ir

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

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
    expect(fits, op, "{} and {} may differ only in axis {}", to_string(op.operands[0].type()),
           to_string(part.type()), axis);
    type.shape[axis] = std::min(type.shape[axis] + part.shape()[axis], kMaxElements + 1);
  }
  return {type};
}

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
        }};

const OpDef kReshape{.name = "reshape",
                     .kind = OpKind::movement,
                     .declares_type = true,
                     .infer =
                         [](const Op& op) {
                           const TensorType& from = op.operands[0].type();
                           expect(from.elements() == op.type().elements(), op,
                                  "{} has {} elements, but {} has {}", to_string(from.shape), from.elements(),
                                  to_string(op.type().shape), op.type().elements());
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
                                     Value cotangent) { return reshape(cotangent, op.operands[0].shape()); }};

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
        }};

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
                   .transpose = transpose_slice};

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
    .transpose = transpose_pad};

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
                        }};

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

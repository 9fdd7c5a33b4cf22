// Reading and writing at positions that are data.

#include "ir/indexing.h"

#include <array>

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

int64_t axis_of(const Op& op) { return op.attributes.integer("axis"); }

Tensor evaluate_tensor(const Op& op, Tensors /*operands*/) {
  Tensor result;
  result.type = op.type();
  const auto append = [&](const auto& numbers) {
    for (const auto number : numbers) result.elements.push_back(make_scalar(op.type().dtype, number));
  };
  if (const auto* integers = std::get_if<Ints>(&op.attributes.at("values"))) {
    append(*integers);
  } else {
    append(op.attributes.reals("values"));
  }
  return result;
}

Types infer_tensor(const Op& op) {
  const TensorType& type = op.type();
  const auto* integers = std::get_if<Ints>(&op.attributes.at("values"));
  const int64_t count =
      integers != nullptr ? std::ssize(*integers) : std::ssize(op.attributes.reals("values"));
  expect(count == type.elements(), op, "{} values do not fit the shape {}", count, to_string(type.shape));
  if (is_float(type.dtype)) return {type};
  const auto fits = [&](int64_t value) { return make_scalar(type.dtype, value).integer == value; };
  expect(integers != nullptr && std::ranges::all_of(*integers, fits), op, "a value is not of type {}",
         to_string(type.dtype));
  return {type};
}

/// Validates the first two operands, and gives the type of the elements that they name.
TensorType indexed_type(const Op& op) {
  const Value x = op.operands[0];
  const Value index = op.operands[1];
  const Ints others = other_axes(x.rank(), {expect_axis(op, x.rank())});
  expect(is_integer(index.dtype()), op, "needs integer indices, but has {}", to_string(index.dtype()));
  expect(index.rank() == x.rank() && pick(index.shape(), others) == pick(x.shape(), others), op,
         "{} and its indices {} may differ only in axis {}", to_string(x.shape()), to_string(index.shape()),
         axis_of(op));
  return {x.dtype(), index.shape()};
}

/// The element of the first operand that the index at `at` names, if there is one.
std::optional<Ints> named_by(const Op& op, Tensors in, Ints at) {
  const int64_t position = in[1]->at(at).integer;
  if (position < 0 || position >= in[0]->type.shape[axis_of(op)]) return std::nullopt;
  at[axis_of(op)] = position;
  return at;
}

Tensor evaluate_scatter(const Op& op, Tensors in) {
  const OpDef* combine = scatter_combiner(op);
  const TensorType scalar{op.type().dtype, {}};
  const Op on_scalars{.def = combine, .results = {{.type = scalar}}};
  Tensor result = *in[0];
  for_each_index(in[1]->type.shape, [&](const Ints& at) {
    const std::optional<Ints> to = named_by(op, in, at);
    if (!to) return;
    const Tensor old(scalar, result.at(*to));
    const Tensor update(scalar, in[2]->at(at));
    result.at(*to) = combine != nullptr ? combine->evaluate(on_scalars, std::array{&old, &update}).elements[0]
                                        : update.elements[0];
  });
  return result;
}

OpDef scatter_def(std::string_view name, decltype(OpDef::jvp) jvp,
                  decltype(OpDef::transpose) transpose = {}) {
  return {.name = name,
          .kind = OpKind::reduction,
          .operands = 3,
          .attributes = {{"axis", AttributeKind::integer}},
          .infer =
              [](const Op& op) {
                expect_same_type(op, indexed_type(op), op.operands[2].type());
                expect(op.is(kScatterSet) || op.operands[0].dtype() != DType::boolean, op,
                       "does not take bool");
                return Types{op.operands[0].type()};
              },
          .evaluate = evaluate_scatter,
          .jvp = std::move(jvp),
          .transpose = std::move(transpose),
          .axes = mixes_its_axis,
          .cost = operations(1)};
}

/// Along its axis, the result follows the indices, and may read any of the first operand.
AxisLinks gather_axes(const Op& op) {
  AxisLinks links = mixes_its_axis(op);
  links[axis_of(op)].operand_axes[1] = kNoAxis;
  links.push_back({AxisLink::Kind::kept, axis_of(op), {kNoAxis, axis_of(op)}});
  return links;
}

Value tangent_or_zero(const Op& op, const Values& tangents, size_t i) {
  return tangents[i] ? tangents[i] : full_like(op.operands[i], 0);
}

/// Each result has the tangent of the last update that reached it, or else its own.
Values set_jvp(const Op& op, const Values& tangents) {
  const Value index = op.operands[1];
  Builder& builder = index.builder();
  const DType counter = position_type(index.shape()[axis_of(op)]);
  const Value none = constant(builder, {counter, op.type().shape}, -1.0);
  const Value turns = iota(builder, {counter, index.shape()}, axis_of(op));
  const Value last = scatter(kScatterMax, none, index, turns, axis_of(op));
  const Value kept = tangents[0] ? select(lt(last, 0.0), tangents[0], 0.0) : Value();
  return {add_or_null(kept, tangents[2] ? gather(tangents[2], last, axis_of(op)) : Value())};
}

/// The elements that tie for a result share it evenly.
Values extremum_jvp(const Op& op, const Values& tangents) {
  const Value index = op.operands[1];
  const Value own = eq(op.operands[0], op.result());
  const Value chosen = eq(op.operands[2], gather(op.result(), index, axis_of(op)));
  const auto total = [&](Value first, Value updates) {
    const Value start = select(own, first, 0.0);
    return scatter(kScatterAdd, start, index, select(chosen, updates, 0.0), axis_of(op));
  };
  const Value one = full_like(op.operands[0], 1);
  const Value ties = total(one, full_like(op.operands[2], 1));
  const Value first = tangent_or_zero(op, tangents, 0);
  return {total(first, tangent_or_zero(op, tangents, 2)) / ties};
}

}  // namespace

const OpDef kTensor{.name = "tensor",
                    .kind = OpKind::source,
                    .operands = 0,
                    .attributes = {{"values", AttributeKind::numbers}},
                    .declares_type = true,
                    .infer = infer_tensor,
                    .evaluate = evaluate_tensor,
                    .axes = [](const Op& op) { return aligned_axes(op, axis_range(0, op.type().rank())); },
                    .cost = operations(0)};

const OpDef kGather{
    .name = "gather",
    .kind = OpKind::movement,
    .operands = 2,
    .attributes = {{"axis", AttributeKind::integer}},
    .infer = [](const Op& op) { return Types{indexed_type(op)}; },
    .evaluate =
        [](const Op& op, Tensors in) {
          return generate(op.type(), [&](const Ints& at) {
            const std::optional<Ints> from = named_by(op, in, at);
            return from ? in[0]->at(*from) : Scalar{};
          });
        },
    .jvp = [](const Op& op, const Values& tangents) { return linear_jvp(op, {tangents[0], op.operands[1]}); },
    .transpose =
        [](const Op& op, size_t, Value cotangent) {
          return scatter(kScatterAdd, full_like(op.operands[0], 0), op.operands[1], cotangent, axis_of(op));
        },
    .axes = gather_axes,
    .cost = operations(8)};

const OpDef kScatterAdd = scatter_def(
    "scatter_add",
    [](const Op& op, const Values& tangents) {
      return tangents[2] ? linear_jvp(op, {tangents[0], op.operands[1], tangents[2]}) : Values{tangents[0]};
    },
    [](const Op& op, size_t index, Value cotangent) {
      return index == 0 ? cotangent : gather(cotangent, op.operands[1], axis_of(op));
    });
const OpDef kScatterSet = scatter_def("scatter_set", set_jvp);
const OpDef kScatterMax = scatter_def("scatter_max", extremum_jvp);
const OpDef kScatterMin = scatter_def("scatter_min", extremum_jvp);

Value tensor(Builder& builder, const Tensor& elements) {
  const auto list = [&]<class T>(T Scalar::* number) {
    std::vector<T> numbers;
    numbers.reserve(elements.elements.size());
    for (const Scalar& element : elements.elements) numbers.push_back(element.*number);
    return Attribute(std::move(numbers));
  };
  Attributes attributes;
  attributes.set("values", is_float(elements.type.dtype) ? list(&Scalar::real) : list(&Scalar::integer));
  return builder.add(kTensor, {}, std::move(attributes), elements.type)[0];
}

Value gather(Value x, Value index, int64_t axis) { return apply(kGather, {x, index}, {{"axis", axis}}); }

Value scatter(const OpDef& kind, Value x, Value index, Value updates, int64_t axis) {
  return apply(kind, {x, index, updates}, {{"axis", axis}});
}

bool is_scatter(const Op& op) { return op.is(kScatterSet) || scatter_combiner(op) != nullptr; }

const OpDef* scatter_combiner(const Op& op) {
  if (op.is(kScatterMax)) return &kMaximum;
  if (op.is(kScatterMin)) return &kMinimum;
  return op.is(kScatterAdd) ? &kAdd : nullptr;
}

}  // namespace gradplan::ir

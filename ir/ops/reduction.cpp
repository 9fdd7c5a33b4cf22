#include <array>
#include <limits>

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

/// Folds the reduced axes with an elementwise op's own evaluator, a whole slab at a time.
Tensor fold(const Op& op, Tensors in) {
  const Tensor& x = *in[0];
  const OpDef& combine = combiner_of(*op.def);
  const Ints& axes = op.attributes.ints("axes");
  const Ints kept = other_axes(x.type.rank(), axes);
  std::optional<Tensor> total;
  Ints at(x.type.rank());
  for_each_index(pick(x.type.shape, axes), [&](const Ints& reduced) {
    for (size_t i = 0; i < axes.size(); ++i) at[axes[i]] = reduced[i];
    Tensor slab = generate(op.type(), [&](const Ints& outer) {
      for (size_t i = 0; i < kept.size(); ++i) at[kept[i]] = outer[i];
      return x.at(at);
    });
    total = total ? combine.evaluate(op, std::array<const Tensor*, 2>{&*total, &slab}) : std::move(slab);
  });
  return total.value_or(Tensor());
}

AxisLinks reduction_axes(const Op& op) {
  AxisLinks links;
  int64_t next = 0;
  for (int64_t axis = 0; axis < op.operands[0].rank(); ++axis) {
    if (contains(op.attributes.ints("axes"), axis)) {
      links.push_back({AxisLink::Kind::reduced, kNoAxis, {axis}});
    } else {
      links.push_back({AxisLink::Kind::kept, next++, {axis}});
    }
  }
  return links;
}

OpDef reduction(std::string_view name, decltype(OpDef::jvp) jvp, decltype(OpDef::transpose) transpose = {}) {
  return {.name = name,
          .kind = OpKind::reduction,
          .attributes = {{"axes", AttributeKind::ints}},
          .infer =
              [](const Op& op) {
                expect(op.operands[0].dtype() != DType::boolean, op, "does not take bool");
                return Types{reduced_type(op, expect_axes(op, op.operands[0].rank()))};
              },
          .evaluate = fold,
          .jvp = std::move(jvp),
          .transpose = std::move(transpose),
          .axes = reduction_axes,
          .cost = operations(1)};
}

Values extremum_jvp(const Op& op, const Values& tangents) {
  const Value x = op.operands[0];
  const Ints& axes = op.attributes.ints("axes");
  const Value chosen = eq(x, spread(op.result(), x.shape(), axes));
  const Value ties = reduce_sum(convert(chosen, x.dtype()), axes);
  return {reduce_sum(select(chosen, tangents[0], 0.0), axes) / ties};
}

Value reduce(const OpDef& def, Value x, const Ints& axes) {
  return axes.empty() ? x : apply(def, {x}, {{"axes", axes}});
}

}  // namespace

const OpDef kReduceSum = reduction("reduce_sum", linear_jvp, [](const Op& op, size_t, Value cotangent) {
  return spread(cotangent, op.operands[0].shape(), op.attributes.ints("axes"));
});
const OpDef kReduceMax = reduction("reduce_max", extremum_jvp);
const OpDef kReduceMin = reduction("reduce_min", extremum_jvp);

const OpDef kArgmax{
    .name = "argmax",
    .kind = OpKind::composite,
    .attributes = {{"axis", AttributeKind::integer}},
    .infer =
        [](const Op& op) {
          expect(op.operands[0].dtype() != DType::boolean, op, "does not take bool");
          return Types{{DType::i64, reduced_type(op, {expect_axis(op, op.operands[0].rank())}).shape}};
        },
    .body =
        [](const Op& op, const Values& operands) {
          const Value x = operands[0];
          const int64_t axis = op.attributes.integer("axis");
          const int64_t size = x.shape()[axis];
          const DType counter = size <= std::numeric_limits<int32_t>::max() ? DType::i32 : DType::i64;
          const Value wins = eq(x, spread(reduce_max(x, {axis}), x.shape(), {axis})) | ne(x, x);
          const Value position = iota(x.builder(), {counter, x.shape()}, axis);
          return Values{
              convert(reduce_min(select(wins, position, static_cast<double>(size)), {axis}), DType::i64)};
        }};

const OpDef kVectorNorm{
    .name = "vector_norm",
    .kind = OpKind::composite,
    .attributes = {{"axes", AttributeKind::ints}},
    .infer =
        [](const Op& op) {
          expect_float(op, op.operands[0]);
          return Types{reduced_type(op, expect_axes(op, op.operands[0].rank()))};
        },
    .body =
        [](const Op& op, const Values& operands) {
          return Values{sqrt(reduce_sum(operands[0] * operands[0], op.attributes.ints("axes")))};
        },
    .jvp =
        [](const Op& op, const Values& tangents) {
          const Value at_zero = eq(op.result(), 0.0);
          const Value along = reduce_sum(tangents[0] * op.operands[0], op.attributes.ints("axes"));
          return Values{select(at_zero, 0.0, along / select(at_zero, 1.0, op.result()))};
        }};

const OpDef& combiner_of(const OpDef& reduction) {
  if (&reduction == &kReduceMax) return kMaximum;
  return &reduction == &kReduceMin ? kMinimum : kAdd;
}

double identity_of(const OpDef& combiner, DType dtype) {
  if (&combiner == &kAdd) return 0;
  const bool lowest = &combiner == &kMaximum;
  if (dtype == DType::u8) return lowest ? 0 : UINT8_MAX;
  if (dtype == DType::i32) return lowest ? INT32_MIN : INT32_MAX;
  return (lowest ? -1 : 1) * std::numeric_limits<double>::infinity();  // Saturates for i64.
}

Value reduce_sum(Value x, const Ints& axes) { return reduce(kReduceSum, x, axes); }
Value reduce_max(Value x, const Ints& axes) { return reduce(kReduceMax, x, axes); }
Value reduce_min(Value x, const Ints& axes) { return reduce(kReduceMin, x, axes); }

Value mean(Value x, const Ints& axes) {
  const Value sum = reduce_sum(x, axes);
  return sum / static_cast<double>(element_count(pick(x.shape(), axes)));
}

Value argmax(Value x, int64_t axis) { return apply(kArgmax, {x}, {{"axis", axis}}); }
Value vector_norm(Value x, const Ints& axes) { return apply(kVectorNorm, {x}, {{"axes", axes}}); }

}  // namespace gradplan::ir

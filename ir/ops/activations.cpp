// Composites whose stable formulas have the right value, but not the right or the cheapest derivative.

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

Types same_float(const Op& op) {
  expect_float(op, op.operands[0]);
  return {op.operands[0].type()};
}

Types same_float_with_axis(const Op& op) {
  expect_axis(op, op.operands[0].rank());
  return same_float(op);
}

int64_t axis_of(const Op& op) { return op.attributes.integer("axis"); }
Value along(Value reduced, Value like, const Op& op) { return spread(reduced, like.shape(), {axis_of(op)}); }
Value sum_along(Value x, const Op& op) { return reduce_sum(x, {axis_of(op)}); }
Value less_max(Value x, const Op& op) { return x - along(reduce_max(x, {axis_of(op)}), x, op); }

/// The element of `x` at each example's label, or zero. A comparison, so no label can cause a stray access.
Value at_label(Value x, Value labels, const Op& op) {
  const bool narrow = labels.dtype() != DType::i64 && x.shape()[axis_of(op)] <= INT32_MAX;
  const DType dtype = narrow ? DType::i32 : DType::i64;
  const Value classes = iota(x.builder(), {dtype, x.shape()}, axis_of(op));
  return sum_along(select(eq(classes, along(convert(labels, dtype), x, op)), x, 0.0), op);
}

}  // namespace

const OpDef kRelu{
    .name = "relu",
    .kind = OpKind::composite,
    .infer = same_float,
    .body = [](const Op&, const Values& in) { return Values{select(le(in[0], 0.0), 0.0, in[0])}; },
    // It tests the result, which the next layer keeps anyway, so the operand can die.
    .jvp = [](const Op& op,
              const Values& tangents) { return Values{select(le(op.result(), 0.0), 0.0, tangents[0])}; }};

const OpDef kSoftplus{
    .name = "softplus",
    .kind = OpKind::composite,
    .infer = same_float,
    .body =
        [](const Op&, const Values& in) {
          const Value linear = relu(in[0]);
          return Values{linear + log1p(exp(-abs(in[0])))};
        },
    .jvp = [](const Op& op,
              const Values& tangents) { return Values{tangents[0] * logistic(op.operands[0])}; }};

const OpDef kSoftmax{.name = "softmax",
                     .kind = OpKind::composite,
                     .attributes = {{"axis", AttributeKind::integer}},
                     .infer = same_float_with_axis,
                     .body =
                         [](const Op& op, const Values& in) {
                           const Value weights = exp(less_max(in[0], op));
                           return Values{weights * along(1.0 / sum_along(weights, op), weights, op)};
                         },
                     .jvp =
                         [](const Op& op, const Values& tangents) {
                           const Value y = op.result();
                           const Value weighted = tangents[0] * y;
                           return Values{weighted - y * along(sum_along(weighted, op), y, op)};
                         }};

const OpDef kLogSoftmax{.name = "log_softmax",
                        .kind = OpKind::composite,
                        .attributes = {{"axis", AttributeKind::integer}},
                        .infer = same_float_with_axis,
                        .body =
                            [](const Op& op, const Values& in) {
                              const Value shifted = less_max(in[0], op);
                              return Values{shifted - along(log(sum_along(exp(shifted), op)), shifted, op)};
                            },
                        .jvp =
                            [](const Op& op, const Values& tangents) {
                              const Value y = op.result();
                              return Values{tangents[0] - along(sum_along(tangents[0] * exp(y), op), y, op)};
                            }};

const OpDef kCrossEntropy{
    .name = "cross_entropy",
    .kind = OpKind::composite,
    .operands = 2,
    .attributes = {{"axis", AttributeKind::integer}},
    .infer =
        [](const Op& op) {
          same_float_with_axis(op);
          const TensorType type = reduced_type(op, {axis_of(op)});
          const TensorType& labels = op.operands[1].type();
          expect(is_integer(labels.dtype) && labels.shape == type.shape, op,
                 "the labels must be integers of shape {}, but are {}", to_string(type.shape),
                 to_string(labels));
          return Types{type};
        },
    .body = [](const Op& op,
               const Values& in) { return Values{-at_label(log_softmax(in[0], axis_of(op)), in[1], op)}; },
    .jvp =
        [](const Op& op, const Values& tangents) {
          const Value labels = convert(op.operands[1], DType::i64);
          const auto classes = static_cast<double>(op.operands[0].shape()[axis_of(op)]);
          const Value not_negative = ge(labels, 0.0);
          const Value counts = not_negative & lt(labels, classes);
          const Value expected = sum_along(tangents[0] * softmax(op.operands[0], axis_of(op)), op);
          return Values{select(counts, expected - at_label(tangents[0], op.operands[1], op), 0.0)};
        }};

Value relu(Value x) { return apply(kRelu, {x}); }
Value softplus(Value x) { return apply(kSoftplus, {x}); }
Value softmax(Value x, int64_t axis) { return apply(kSoftmax, {x}, {{"axis", axis}}); }
Value log_softmax(Value x, int64_t axis) { return apply(kLogSoftmax, {x}, {{"axis", axis}}); }

Value cross_entropy(Value logits, Value labels, int64_t axis) {
  return apply(kCrossEntropy, {logits, labels}, {{"axis", axis}});
}

}  // namespace gradplan::ir

#include <limits>

#include "ir/indexing.h"
#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

/// A dot over the last two axes. Their letters are capitals, which leaves the others for the batch.
Value batched_dot(Value lhs, Value rhs, const char* left, const char* right, const char* result) {
  std::string batch(lhs.rank() - 2, ' ');
  std::iota(batch.begin(), batch.end(), 'a');
  return dot(lhs, rhs, fmt::format("{0}{1},{0}{2}->{0}{3}", batch, left, right, result));
}

Value products(Value query, Value key) { return batched_dot(query, key, "LE", "SE", "LS"); }
Value weighted_sum(Value weights, Value value) { return batched_dot(weights, value, "LS", "SV", "LV"); }

Scoring scoring_of(const Op& op, const Values& operands) {
  return {operands.size() > 3 ? operands[3] : Value(), op.attributes.integer("causal") != 0,
          op.attributes.real("scale")};
}

Types infer_attention(const Op& op) {
  expect(op.operands.size() == 3 || op.operands.size() == 4, op, "takes 3 or 4 operands, but has {}",
         op.operands.size());
  expect_flag(op, "causal");
  const Value query = op.operands[0];
  expect_float(op, query);
  for (const Value operand : op.operands) expect(operand.rank() >= 2, op, "each operand needs two axes");
  const auto matrices = [&](int64_t rows, int64_t columns) {
    TensorType type = query.type();
    type.shape[query.rank() - 2] = rows;
    type.shape.back() = columns;
    return type;
  };
  const auto rows_of = [](Value x) { return x.shape()[x.rank() - 2]; };
  const int64_t keys = rows_of(op.operands[1]);
  const int64_t width = op.operands[2].shape().back();
  expect_same_type(op, op.operands[1].type(), matrices(keys, query.shape().back()));
  expect_same_type(op, op.operands[2].type(), matrices(keys, width));
  if (op.operands.size() > 3) expect_same_type(op, op.operands[3].type(), matrices(rows_of(query), keys));
  return {matrices(rows_of(query), width)};
}

Values attention_jvp(const Op& op, const Values& tangents) {
  const Value query = op.operands[0];
  const Value key = op.operands[1];
  const Scoring scoring = scoring_of(op, op.operands);
  const Value weights = attention_weights(query, key, scoring);
  const Value from_values = tangents[2] ? weighted_sum(weights, tangents[2]) : Value();

  const Value from_query = tangents[0] ? products(tangents[0], key) : Value();
  Value scores = add_or_null(from_query, tangents[1] ? products(query, tangents[1]) : Value());
  if (scores) scores = scores * scoring.scale;
  if (scoring.mask) scores = add_or_null(scores, tangents[3]);
  if (!scores) return {from_values};
  const Ints keys{query.rank() - 1};
  const Value raised = scores * weights;
  const Value shifts = raised - weights * spread(reduce_sum(raised, keys), weights.shape(), keys);
  return {add_or_null(from_values, weighted_sum(shifts, op.operands[2]))};
}

}  // namespace

const OpDef kAttention{
    .name = "attention",
    .kind = OpKind::composite,
    .operands = kVariadic,
    .attributes = {{"causal", AttributeKind::integer}, {"scale", AttributeKind::real}},
    .infer = infer_attention,
    .body =
        [](const Op& op, const Values& in) {
          return Values{weighted_sum(attention_weights(in[0], in[1], scoring_of(op, in)), in[2])};
        },
    .jvp = attention_jvp};

Value attention_weights(Value query, Value key, const Scoring& scoring) {
  Value scores = products(query, key) * scoring.scale;
  const int64_t keys = scores.rank() - 1;
  if (scoring.mask) scores = scores + scoring.mask;
  if (scoring.causal) {
    const Shape& shape = scores.shape();
    const TensorType positions{position_type(std::max(shape[keys - 1], shape[keys])), shape};
    const Value column = iota(query.builder(), positions, keys);
    scores = select(le(column, iota(query.builder(), positions, keys - 1)), scores, kMasked);
  }
  // A causal query always sees the first key.
  if (!scoring.mask) return softmax(scores, keys);
  const Value blind = spread(eq(reduce_max(scores, {keys}), kMasked), scores.shape(), {keys});
  return select(blind, 0.0, softmax(select(blind, 0.0, scores), keys));
}

Value attention(Value query, Value key, Value value, const Scoring& scoring) {
  Values operands{query, key, value};
  if (scoring.mask) operands.push_back(scoring.mask);
  return apply(kAttention, operands, {{"causal", int64_t{scoring.causal ? 1 : 0}}, {"scale", scoring.scale}});
}

}  // namespace gradplan::ir

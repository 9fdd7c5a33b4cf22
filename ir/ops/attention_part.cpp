#include <array>

#include "ir/ops/attention_algebra.h"

namespace gradplan::ir {
namespace {

using Role = Value AttentionOperands::*;

constexpr std::array<std::string_view, 5> kPartNames{"norm", "output", "query_grad", "key_grad",
                                                     "value_grad"};

/// A part's operands, in order, less its mask and what is kept.
std::vector<Role> roles_of(AttentionPart part) {
  using In = AttentionOperands;
  switch (part) {
    case AttentionPart::norm: return {&In::query, &In::key};
    case AttentionPart::output: return {&In::query, &In::key, &In::norm, &In::value};
    case AttentionPart::value_grad: return {&In::query, &In::key, &In::norm, &In::cotangent};
    default: return {&In::query, &In::key, &In::norm, &In::value, &In::cotangent, &In::overlap};
  }
}

Types infer_part(const Op& op) {
  const AttentionPart part = part_of(op);
  expect_operand_count(op, roles_of(part).size());
  const AttentionOperands in = attention_operands(op, op.operands);
  expect_attention_operands(op, in, scoring_of(op, op.operands));
  switch (part) {
    case AttentionPart::norm: return {matrices_like(in.query, rows_of(in.query), 2)};
    case AttentionPart::output: return {matrices_like(in.query, rows_of(in.query), in.value.shape().back())};
    case AttentionPart::query_grad: return {in.query.type()};
    case AttentionPart::key_grad: return {in.key.type()};
    default: return {matrices_like(in.key, rows_of(in.key), in.cotangent.shape().back())};
  }
}

/// One logarithm could stand for both numbers, but would lose the sum beside a huge mask.
Value norm_of(Value scores) {
  const Ints keys{scores.rank() - 1};
  const Value largest = reduce_max(scores, keys);
  const Value blind = eq(largest, kMaskedScore);
  const Value shift = select(blind, 0.0, largest);
  const Value sum = reduce_sum(exp(scores - spread(shift, scores.shape(), keys)), keys);
  const Shape column = matrices_like(scores, rows_of(scores), 1).shape;
  return concat({reshape(shift, column), reshape(select(blind, 0.0, 1.0 / sum), column)}, keys[0]);
}

Values part_body(const Op& op, const Values& operands) {
  const AttentionPart part = part_of(op);
  const AttentionOperands in = attention_operands(op, operands);
  const Scoring scoring = scoring_of(op, operands);
  const Value scores = attention_scores(in.query, in.key, scoring);
  if (part == AttentionPart::norm) return {norm_of(scores)};

  const int64_t keys = scores.rank() - 1;
  const auto for_each_key = [&](Value x, int64_t column) {
    const Shape queries(x.shape().begin(), x.shape().end() - 1);
    return spread(reshape(slice_axis(x, keys, column, column + 1), queries), scores.shape(), {keys});
  };
  const Value raised = exp(scores - for_each_key(in.norm, 0));
  const Value weights = raised * for_each_key(in.norm, 1);
  if (part == AttentionPart::output) return {sum_over_keys(where_kept(weights, scoring), in.value)};
  if (part == AttentionPart::value_grad)
    return {sum_over_queries(where_kept(weights, scoring), in.cotangent)};
  const Value of_weights = where_kept(pair_products(in.cotangent, in.value), scoring);
  const Value of_scores = (of_weights - for_each_key(in.overlap, 0)) * weights * scoring.scale;
  return {part == AttentionPart::query_grad ? sum_over_keys(of_scores, in.key)
                                            : sum_over_queries(of_scores, in.query)};
}

/// Only the batch axes are kept: a causal score depends on the positions of its query and its key.
AxisLinks part_axes(const Op& op) { return aligned_axes(op, {op.type().rank() - 2, op.type().rank() - 1}); }

/// Each part makes the scores again, and then does up to two more products of about that size.
Cost part_cost(const Op& op) {
  const AttentionOperands in = attention_operands(op, op.operands);
  const double products = in.overlap ? 3 : in.norm ? 2 : 1;
  return {.multiply_adds = products * static_cast<double>(in.query.type().elements()) *
                           static_cast<double>(rows_of(in.key))};
}

}  // namespace

const OpDef kAttentionPart{.name = "attention_part",
                           .kind = OpKind::composite,
                           .operands = kVariadic,
                           .attributes = {{"part", AttributeKind::text},
                                          {"causal", AttributeKind::integer},
                                          {"scale", AttributeKind::real}},
                           .infer = infer_part,
                           .body = part_body,
                           .axes = part_axes,
                           .cost = part_cost};

std::string_view to_string(AttentionPart part) { return kPartNames.at(static_cast<size_t>(part)); }

AttentionPart part_of(const Op& op) {
  const std::string& name = op.attributes.text("part");
  expect(contains(kPartNames, name), op, "there is no part {}", quote(name));
  return static_cast<AttentionPart>(position_of(kPartNames, name));
}

AttentionOperands attention_operands(const Op& op, const Values& operands) {
  AttentionOperands named;
  auto next = operands.begin();
  for (const Role role : roles_of(part_of(op))) named.*role = *next++;
  return named;
}

Value attention_part(AttentionPart part, const AttentionOperands& given, const Scoring& scoring) {
  Values operands;
  for (const Role role : roles_of(part)) operands.push_back(given.*role);
  return add_scored(kAttentionPart, operands, scoring, {{"part", std::string(to_string(part))}})[0];
}

}  // namespace gradplan::ir

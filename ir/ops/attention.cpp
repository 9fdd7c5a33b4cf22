#include "ir/ops/attention_algebra.h"

namespace gradplan::ir {
namespace {

/// Validates the operands of an `attention`, or with 4 of them before the mask, of its gradient.
void expect_whole_operands(const Op& op, size_t count) {
  const Values& in = op.operands;
  expect_operand_count(op, count);
  expect_attention_operands(
      op, {.query = in[0], .key = in[1], .value = in[2], .cotangent = count > 3 ? in[3] : Value()},
      scoring_of(op, in));
}

/// The product of softmax's Jacobian, which is symmetric, with `x`.
Value through_softmax(Value weights, Value x) {
  const Ints keys{weights.rank() - 1};
  const Value raised = x * weights;
  return raised - weights * spread(reduce_sum(raised, keys), weights.shape(), keys);
}

Values attention_jvp(const Op& op, const Values& tangents) {
  const Value query = op.operands[0];
  const Value key = op.operands[1];
  const Scoring scoring = scoring_of(op, op.operands);
  const Value weights = attention_weights(query, key, scoring);
  const Value from_values = tangents[2] ? sum_over_keys(where_kept(weights, scoring), tangents[2]) : Value();

  const Value from_query = tangents[0] ? pair_products(tangents[0], key) : Value();
  Value scores = add_or_null(from_query, tangents[1] ? pair_products(query, tangents[1]) : Value());
  if (scores) scores = scores * scoring.scale;
  if (scoring.mask) scores = add_or_null(scores, tangents[3]);
  if (!scores) return {from_values};
  return {add_or_null(from_values,
                      sum_over_keys(where_kept(through_softmax(weights, scores), scoring), op.operands[2]))};
}

/// Keeps the three gradients in one op, which needs no matrix of scores.
std::optional<Values> attention_vjp(const Op& op, const Values& cotangents, const std::vector<bool>& wanted) {
  // A mask's gradient is as large as the scores, so then nothing is gained.
  if (wanted.size() > 3 && wanted[3]) return std::nullopt;
  const Values& in = op.operands;
  return attention_grad(in[0], in[1], in[2], cotangents[0], scoring_of(op, in));
}

/// `scores` where a causal query sees the key.
Value hide_later_keys(Value scores, int64_t first_query) {
  const Shape& shape = scores.shape();
  const int64_t keys = scores.rank() - 1;
  const TensorType positions{position_type(std::max(first_query + shape[keys - 1], shape[keys])), shape};
  const Value column = iota(scores.builder(), positions, keys);
  const Value row = iota(scores.builder(), positions, keys - 1);
  return select(le(column, first_query > 0 ? row + static_cast<double>(first_query) : row), scores,
                kMaskedScore);
}

struct FiniteScores {
  Value scores;  ///< With no mask for a blind query.
  Value blind;   ///< For each query, whether all of its keys are masked. Null if that cannot be.
};

/// The mask alone tells which queries are blind, and is mostly the same for every head.
FiniteScores finite_scores(Value query, Value key, const Scoring& scoring) {
  // A causal query always sees the first key.
  if (!scoring.mask) return {attention_scores(query, key, scoring)};
  const Ints keys{query.rank() - 1};
  const Value mask = scoring.causal ? hide_later_keys(scoring.mask, scoring.first_query) : scoring.mask;
  const Value blind = eq(reduce_max(mask, keys), kMaskedScore);
  const Value opened = select(spread(blind, mask.shape(), keys), 0.0, mask);
  return {attention_scores(query, key, {.mask = opened, .scale = scoring.scale}), blind};
}

/// The weights before their division by each query's sum. That is left to the far smaller matrices that they
/// meet.
struct Exponentials {
  Exponentials(Value query, Value key, const Scoring& scoring) {
    const auto [scores, blind] = finite_scores(query, key, scoring);
    const Ints keys{scores.rank() - 1};
    raised = exp(scores - spread(reduce_max(scores, keys), scores.shape(), keys));
    inverse = 1.0 / reduce_sum(raised, keys);
    if (blind) inverse = select(blind, 0.0, inverse);
  }

  Value normalized(Value by_query) const {
    return by_query * spread(inverse, by_query.shape(), {by_query.rank() - 1});
  }

  Value raised;
  Value inverse;
};

}  // namespace

const OpDef kAttention{
    .name = "attention",
    .kind = OpKind::composite,
    .operands = kVariadic,
    .attributes = {{"causal", AttributeKind::integer}, {"scale", AttributeKind::real}},
    .infer =
        [](const Op& op) {
          expect_whole_operands(op, 3);
          const Value query = op.operands[0];
          return Types{matrices_like(query, rows_of(query), op.operands[2].shape().back())};
        },
    .body =
        [](const Op& op, const Values& in) {
          return Values{attention_in_primitives(in[0], in[1], in[2], scoring_of(op, in))};
        },
    .jvp = attention_jvp,
    .vjp = attention_vjp};

const OpDef kAttentionGrad{.name = "attention_grad",
                           .kind = OpKind::composite,
                           .operands = kVariadic,
                           .attributes = {{"causal", AttributeKind::integer}, {"scale", AttributeKind::real}},
                           .infer =
                               [](const Op& op) {
                                 expect_whole_operands(op, 4);
                                 return types_of(std::span(op.operands).first(3));
                               },
                           .body =
                               [](const Op& op, const Values& in) {
                                 return attention_grad_in_primitives(in[0], in[1], in[2], in[3],
                                                                     scoring_of(op, in));
                               }};

TensorType matrices_like(Value like, int64_t rows, int64_t columns) {
  TensorType type = like.type();
  type.shape[like.rank() - 2] = rows;
  type.shape.back() = columns;
  return type;
}

void expect_operand_count(const Op& op, size_t count) {
  const size_t given = op.operands.size();
  const size_t most = count + (given > count && op.operands.back().dtype() == DType::boolean ? 2 : 1);
  expect(given >= count && given <= most, op, "takes {} or {} operands, but has {}", most - 1, most, given);
}

void expect_attention_operands(const Op& op, const AttentionOperands& given, const Scoring& scoring) {
  expect_flag(op, "causal");
  const Value query = given.query;
  expect_float(op, query);
  for (const Value operand : op.operands) expect(operand.rank() >= 2, op, "each operand needs two axes");
  const auto expect_matrices = [&](Value x, int64_t rows, int64_t columns) {
    if (x) expect_same_type(op, x.type(), matrices_like(query, rows, columns));
  };
  const int64_t keys = rows_of(given.key);
  const int64_t width = (given.value       ? given.value
                         : given.cotangent ? given.cotangent
                                           : query)
                            .shape()
                            .back();
  expect_matrices(given.key, keys, query.shape().back());
  expect_matrices(given.norm, rows_of(query), 2);
  expect_matrices(given.value, keys, width);
  expect_matrices(given.cotangent, rows_of(query), width);
  expect_matrices(given.overlap, rows_of(query), 1);
  expect_matrices(scoring.mask, rows_of(query), keys);
  if (scoring.kept)
    expect_same_type(op, scoring.kept.type(),
                     {DType::boolean, matrices_like(query, rows_of(query), keys).shape});
}

Scoring scoring_of(const Op& op, const Values& operands) {
  size_t unmasked = op.is(kAttention) ? 3 : 4;
  if (op.is(kAttentionPart)) {
    const AttentionOperands given = attention_operands(op, operands);
    unmasked = std::ranges::count_if(
        std::array{given.query, given.key, given.norm, given.value, given.cotangent, given.overlap},
        [](Value x) { return static_cast<bool>(x); });
  }
  Scoring scoring{.causal = op.attributes.integer("causal") != 0, .scale = op.attributes.real("scale")};
  for (size_t i = unmasked; i < operands.size(); ++i)
    (i + 1 == operands.size() && operands[i].dtype() == DType::boolean ? scoring.kept : scoring.mask) =
        operands[i];
  return scoring;
}

Values add_scored(const OpDef& def, Values operands, const Scoring& scoring, Attributes attributes) {
  internal_check(scoring.first_query == 0, "{} has no first query", def.name);
  if (scoring.mask) operands.push_back(scoring.mask);
  if (scoring.kept) operands.push_back(scoring.kept);
  attributes.set("causal", int64_t{scoring.causal ? 1 : 0});
  attributes.set("scale", scoring.scale);
  return operands[0].builder().add(def, operands, std::move(attributes));
}

Value attention_scores(Value query, Value key, const Scoring& scoring) {
  Value scores = pair_products(query, key) * scoring.scale;
  if (scoring.mask) scores = scores + scoring.mask;
  return scoring.causal ? hide_later_keys(scores, scoring.first_query) : scores;
}

Value attention_weights(Value query, Value key, const Scoring& scoring) {
  const auto [scores, blind] = finite_scores(query, key, scoring);
  const int64_t keys = scores.rank() - 1;
  const Value weights = softmax(scores, keys);
  return blind ? select(spread(blind, scores.shape(), {keys}), 0.0, weights) : weights;
}

Value attention_in_primitives(Value query, Value key, Value value, const Scoring& scoring) {
  const Exponentials weights(query, key, scoring);
  return weights.normalized(sum_over_keys(where_kept(weights.raised, scoring), value));
}

Values attention_grad_in_primitives(Value query, Value key, Value value, Value cotangent,
                                    const Scoring& scoring) {
  const Exponentials weights(query, key, scoring);
  const Ints last{query.rank() - 1};
  const Value normalized = weights.normalized(cotangent);
  const Value kept = where_kept(weights.raised, scoring);
  const Value overlap = reduce_sum(normalized * weights.normalized(sum_over_keys(kept, value)), last);
  const Value of_scores = (where_kept(pair_products(normalized, value), scoring) -
                           spread(overlap, weights.raised.shape(), last)) *
                          weights.raised * scoring.scale;
  const Value of_key = sum_over_queries(of_scores, query);
  const Value of_query = sum_over_keys(of_scores, key);
  return {of_query, of_key, sum_over_queries(kept, normalized)};
}

Value attention(Value query, Value key, Value value, const Scoring& scoring) {
  return add_scored(kAttention, {query, key, value}, scoring)[0];
}

Values attention_grad(Value query, Value key, Value value, Value cotangent, const Scoring& scoring) {
  return add_scored(kAttentionGrad, {query, key, value, cotangent}, scoring);
}

}  // namespace gradplan::ir

#pragma once

#include <limits>
#include <numeric>

#include "ir/attention.h"
#include "ir/ops/rules.h"

/// What the definitions of attention and of its parts share.
namespace gradplan::ir {

constexpr double kMaskedScore = -std::numeric_limits<double>::infinity();

/// A dot over the last two axes. Their letters are capitals, which leaves the others for the batch.
inline Value batched_dot(Value lhs, Value rhs, const char* left, const char* right, const char* result) {
  std::string batch(lhs.rank() - 2, ' ');
  std::iota(batch.begin(), batch.end(), 'a');
  return dot(lhs, rhs, fmt::format("{0}{1},{0}{2}->{0}{3}", batch, left, right, result));
}

inline Value pair_products(Value of_queries, Value of_keys) {
  return batched_dot(of_queries, of_keys, "LE", "SE", "LS");
}
inline Value sum_over_keys(Value weights, Value of_keys) {
  return batched_dot(weights, of_keys, "LS", "SV", "LV");
}
inline Value sum_over_queries(Value weights, Value of_queries) {
  return batched_dot(weights, of_queries, "LS", "LV", "SV");
}

/// Scaled and masked.
Value attention_scores(Value query, Value key, const Scoring& scoring);

/// A product, and not a select, since in PyTorch a dropped NaN stays NaN.
inline Value where_kept(Value by_pair, const Scoring& scoring) {
  return scoring.kept ? by_pair * convert(scoring.kept, by_pair.dtype()) : by_pair;
}

/// `count` leaves out the mask and what is kept.
void expect_operand_count(const Op& op, size_t count);
/// Checks the operands that are not null against each other.
void expect_attention_operands(const Op& op, const AttentionOperands& given, const Scoring& scoring);
/// The type of `like` with other sizes on its last two axes.
TensorType matrices_like(Value like, int64_t rows, int64_t columns);
inline int64_t rows_of(Value x) { return x.shape()[x.rank() - 2]; }

Values add_scored(const OpDef& def, Values operands, const Scoring& scoring, Attributes attributes = {});

}  // namespace gradplan::ir

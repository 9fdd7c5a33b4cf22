#include <cmath>
#include <limits>

#include "frontend/ops/arguments.h"
#include "frontend/ops/indexing.h"
#include "ir/indexing.h"

namespace gradplan::ops {
namespace {

Shape batch_of(Value x) { return {x.shape().begin(), x.shape().end() - 2}; }
int64_t rows_of(Value x) { return x.shape()[x.rank() - 2]; }

Shape matrices(Shape batch, int64_t rows, int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

/// Repeats each head of `x` for its group of the query's heads.
Value share_heads(const Checker& check, Value x, Value query) {
  check(x.rank() >= 3 && query.rank() >= 3, "'enable_gqa' needs an axis of heads");
  const int64_t axis = x.rank() - 3;
  const int64_t heads = query.shape()[query.rank() - 3];
  check(heads % x.shape()[axis] == 0, "{} heads cannot be shared among the query's {}", x.shape()[axis],
        heads);
  Shape grouped = x.shape();
  grouped.insert(grouped.begin() + axis + 1, heads / x.shape()[axis]);
  return ops::flatten(ir::spread(x, grouped, {axis + 1}), axis, axis + 1);
}

}  // namespace

Value scaled_dot_product_attention(Value query, Value key, Value value, const AttentionOptions& options) {
  const Checker check("scaled_dot_product_attention", query);
  check.floating(query);
  for (const Value x : {query, key, value}) {
    check(x.rank() >= 2 && x.dtype() == query.dtype(), "needs matrices of one dtype, but has {} and {}",
          to_string(query.type()), to_string(x.type()));
  }
  check(key.shape().back() == query.shape().back() && rows_of(key) == rows_of(value),
        "the query {}, key {} and value {} do not fit together", to_string(query.shape()),
        to_string(key.shape()), to_string(value.shape()));
  if (options.enable_gqa) {
    key = share_heads(check, key, query);
    value = share_heads(check, value, query);
  }
  const Shape scores_batch = broadcast_shapes(check, batch_of(query), batch_of(key));
  const Shape batch = broadcast_shapes(check, scores_batch, batch_of(value));
  const auto with_batch = [](Value x, const Shape& sizes) {
    return broadcast_to(x, matrices(sizes, rows_of(x), x.shape().back()));
  };
  query = with_batch(query, batch);
  key = with_batch(key, batch);
  value = with_batch(value, batch);

  ir::Scoring scoring{
      .causal = options.is_causal,
      .scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.shape().back())))};
  if (Value mask = options.attn_mask) {
    const TensorType scores{query.dtype(), matrices(batch, rows_of(query), rows_of(key))};
    check(broadcast_shapes(check, scores.shape, mask.shape()) == scores.shape,
          "the mask {} does not broadcast to the scores {}", to_string(mask.shape()),
          to_string(scores.shape));
    if (mask.dtype() == DType::boolean) {
      const Value open = ir::constant(check.builder(), {scores.dtype, mask.shape()}, 0.0);
      mask = ir::select(mask, open, -std::numeric_limits<double>::infinity());
    }
    scoring.mask = materialize(check.builder(), mask, scores);
  }
  if (!options.dropout) return ir::attention(query, key, value, scoring);
  // Values that share their weights also share what is dropped of them.
  const TensorType weights{DType::f32, matrices(scores_batch, rows_of(query), rows_of(key))};
  scoring.kept = with_batch(ir::lt(0.0, options.dropout(ir::constant(check.builder(), weights, 1.0))), batch);
  return ir::attention(query, key, value, scoring) *
         (options.dropout_p < 1 ? 1 / (1 - options.dropout_p) : 1);
}

}  // namespace gradplan::ops

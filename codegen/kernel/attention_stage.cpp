#include "codegen/kernel/attention_stage.h"

#include <algorithm>

namespace gradplan::codegen {

using ir::AttentionPart;

Stage build_attention(Program& program, const ir::Op& part, BufferId target, const ElementOf& element) {
  const AttentionPart made = ir::part_of(part);
  const ir::AttentionOperands in = ir::attention_operands(part, part.operands);
  const ir::Scoring scoring = ir::scoring_of(part, part.operands);
  const bool is_by_key = made == AttentionPart::key_grad || made == AttentionPart::value_grad;
  const int64_t batch_rank = in.query.rank() - 2;

  Stage stage{.label = "attention", .origin = program.buffers[target].origin};
  Indices batch;
  for (int64_t axis = 0; axis < batch_rank; ++axis)
    batch.push_back(program.add_axis(stage, {in.query.shape()[axis]}));
  Attention attention{.is_causal = scoring.causal, .scale = scoring.scale};
  const auto add_own_axis = [&](int64_t& number, int64_t extent, bool reduced) {
    number = std::ssize(stage.axes);
    stage.axes.push_back({extent, reduced});
    return program.pool.axis(number, extent);
  };
  const ir::Value values = in.value ? in.value : in.cotangent;
  const Index query = add_own_axis(attention.query_axis, in.query.shape()[batch_rank], is_by_key);
  const Index key = add_own_axis(attention.key_axis, in.key.shape()[batch_rank], !is_by_key);
  // These count as reduced because no tile may own just a part of them.
  const Index width = add_own_axis(attention.width_axis, in.query.shape().back(), true);
  const Index value = add_own_axis(attention.value_axis, values ? values.shape().back() : 1, true);
  const Index norm = add_own_axis(attention.norm_axis, 2, true);

  const auto at = [&](const Index& row, const Index& column) {
    Indices indices = batch;
    indices.insert(indices.end(), {row, column});
    return indices;
  };
  const auto read = [&](Attention::Role role, ir::Value x, const Index& row, const Index& column) {
    if (x) attention.operands.at(role) = element(x, at(row, column));
  };
  read(Attention::query, in.query, query, width);
  read(Attention::key, in.key, key, width);
  read(Attention::mask, scoring.mask, query, key);
  read(Attention::kept, scoring.kept, query, key);
  read(Attention::largest, in.norm, query, 0);
  read(Attention::inverse_sum, in.norm, query, 1);
  read(Attention::value, in.value, key, value);
  read(Attention::cotangent, in.cotangent, query, value);
  read(Attention::overlap, in.overlap, query, 0);

  const Index& column = made == AttentionPart::norm ? norm : in.overlap ? width : value;
  stage.stores.push_back({.buffer = target,
                          .indices = at(is_by_key ? key : query, column),
                          .value = program.pool.zero(DType::f32),
                          .combine = &ir::kAdd,
                          .part = made});
  stage.kind = attention;
  return stage;
}

const Attention& attention_of(const Stage& stage) { return std::get<Attention>(stage.kind); }

const Store* store_of(const Stage& attention, AttentionPart part) {
  const auto found = std::ranges::find(attention.stores, part, &Store::part);
  return found != attention.stores.end() ? &*found : nullptr;
}

int64_t own_axis(const Stage& attention) {
  const Attention& axes = attention_of(attention);
  return attention.axes[axes.query_axis].reduced ? axes.key_axis : axes.query_axis;
}

int64_t walked_axis(const Stage& attention) {
  const Attention& axes = attention_of(attention);
  return attention.axes[axes.query_axis].reduced ? axes.query_axis : axes.key_axis;
}

int64_t column_axis(const Stage& attention, const Store& result) {
  const Attention& axes = attention_of(attention);
  if (result.part == AttentionPart::norm) return axes.norm_axis;
  return result.part == AttentionPart::output || result.part == AttentionPart::value_grad ? axes.value_axis
                                                                                          : axes.width_axis;
}

int64_t products_per_pair(const Stage& attention) {
  const int64_t width = attention.axes[attention_of(attention).width_axis].extent;
  const int64_t value = attention.axes[attention_of(attention).value_axis].extent;
  int64_t products = width;
  for (const Store& store : attention.stores) {
    if (store.part == AttentionPart::query_grad || store.part == AttentionPart::key_grad) products += width;
    if (store.part != AttentionPart::norm) products += value;
  }
  return products;
}

}  // namespace gradplan::codegen

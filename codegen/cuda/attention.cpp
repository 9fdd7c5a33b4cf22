#include "codegen/cuda/attention.h"

#include <algorithm>

#include "codegen/cuda/block_product.h"
#include "codegen/kernel/attention_stage.h"
#include "codegen/kernel/reorder.h"

namespace gradplan::codegen::cuda {
namespace {

using ir::AttentionPart;

constexpr int64_t kMaxRows = 64;
constexpr int64_t kMaxStep = 64;
// Of the 255 registers of a thread, this many may hold sums.
constexpr int64_t kMaxSums = 128;
// The parts of one attention are made close together.
constexpr size_t kMaxDistance = 64;

int64_t padded(int64_t extent) { return std::max(power_of_two_for(extent), kAttentionWarpRows); }

/// The registers that each thread needs for its results, and for scores in steps of `step`.
int64_t sums_of(const Stage& stage, int64_t step) {
  const Attention& attention = attention_of(stage);
  int64_t columns = step * (attention.operands[Attention::overlap] != nullptr ? 2 : 1);
  for (const Store& store : stage.stores) {
    if (store.part != AttentionPart::norm) columns += padded(stage.axes[column_axis(stage, store)].extent);
  }
  return columns * kAttentionWarpRows / kWarpThreads;
}

/// One stage that does both, if they belong together.
std::optional<Stage> both(const Stage& first, const Stage& second) {
  if (!second.is<Attention>() || first.stores.size() + second.stores.size() != 2) return std::nullopt;
  const Attention& a = attention_of(first);
  const Attention& b = attention_of(second);
  const auto shares = [&](Attention::Role role) { return a.operands.at(role) == b.operands.at(role); };
  if (!shares(Attention::query) || !shares(Attention::key) || !shares(Attention::mask) ||
      a.is_causal != b.is_causal || a.scale != b.scale)
    return std::nullopt;
  const bool is_forward = store_of(first, AttentionPart::norm) != nullptr &&
                          store_of(second, AttentionPart::output) != nullptr &&
                          b.operands[Attention::largest]->number == first.stores[0].buffer;
  const auto are = [&](AttentionPart x, AttentionPart y) {
    return first.stores[0].part == x && second.stores[0].part == y;
  };
  const bool is_backward = (are(AttentionPart::key_grad, AttentionPart::value_grad) ||
                            are(AttentionPart::value_grad, AttentionPart::key_grad)) &&
                           shares(Attention::largest) && shares(Attention::kept) &&
                           shares(Attention::cotangent);
  if (!is_forward && !is_backward) return std::nullopt;

  const bool second_leads = is_forward || second.stores[0].part == AttentionPart::key_grad;
  Stage merged = second_leads ? second : first;
  merged.stores = {first.stores[0], second.stores[0]};
  merged.recomputed_flops = first.recomputed_flops + second.recomputed_flops;
  if (is_forward)
    merged.as<Attention>()->operands[Attention::largest] =
        merged.as<Attention>()->operands[Attention::inverse_sum] = nullptr;
  return sums_of(merged, kAttentionWarpRows) <= kMaxSums ? std::optional(merged) : std::nullopt;
}

}  // namespace

void pair_attention(std::vector<Stage>& stages) {
  for (size_t i = 0; i < stages.size(); ++i) {
    for (size_t j = i + 1; stages[i].is<Attention>() && j < std::min(stages.size(), i + kMaxDistance); ++j) {
      std::optional<Stage> merged = both(stages[i], stages[j]);
      if (!merged) continue;
      const auto between = std::span(stages).subspan(i + 1, j - i - 1);
      const bool rises = can_pass(stages[j], between);
      if (!rises && !can_pass(stages[i], between)) continue;
      stages[rises ? i : j] = std::move(*merged);
      stages.erase(stages.begin() + static_cast<int64_t>(rises ? j : i--));
      break;
    }
  }
}

void choose_attention_shape(Stage& stage, const Machine& machine) {
  auto& attention = std::get<Attention>(stage.kind);
  attention.precision = machine.precision_of(load_of(attention.operands[Attention::query])->dtype, false);
  stage.block_shape.assign(stage.axes.size(), 1);
  for (const int64_t axis : {attention.width_axis, attention.value_axis})
    stage.block_shape[axis] = padded(stage.axes[axis].extent);
  stage.block_shape[attention.norm_axis] = 2;
  int64_t& rows = stage.block_shape[own_axis(stage)] =
      std::min(padded(stage.axes[own_axis(stage)].extent), kMaxRows);
  int64_t& step = stage.block_shape[walked_axis(stage)] =
      std::min(padded(stage.axes[walked_axis(stage)].extent), kMaxStep);
  while (step > kAttentionWarpRows &&
         (sums_of(stage, step) > kMaxSums || attention_bytes(stage) > kMaxSharedBytes))
    step /= 2;
  while (attention_bytes(stage) > kMaxSharedBytes) rows /= 2;
}

AttentionTiles tiles_of(const Stage& attention) {
  const auto& operands = attention_of(attention).operands;
  const bool is_by_key = own_axis(attention) == attention_of(attention).key_axis;
  const auto makes = [&](AttentionPart part) { return store_of(attention, part) != nullptr; };
  const bool differentiates = makes(AttentionPart::query_grad) || makes(AttentionPart::key_grad);
  const bool weighs = makes(AttentionPart::output) || makes(AttentionPart::value_grad);
  AttentionTiles tiles{{operands[Attention::query], operands[Attention::cotangent]},
                       {operands[Attention::key], operands[Attention::value]},
                       (differentiates ? 1 : 0) + (weighs ? 1 : 0)};
  if (is_narrow(load_of(operands[Attention::query])->dtype)) tiles.weights = 0;
  if (is_by_key) std::swap(tiles.own, tiles.walked);
  if (!differentiates) tiles.own[1] = nullptr;
  if (!differentiates && !weighs) tiles.walked[1] = nullptr;
  return tiles;
}

int64_t attention_bytes(const Stage& attention) {
  const AttentionTiles tiles = tiles_of(attention);
  const ir::Ints& shape = attention.block_shape;
  const auto width = [&](const std::array<const Expr*, 2>& pair) {
    return shape[attention_of(attention).width_axis] +
           (pair[1] != nullptr ? shape[attention_of(attention).value_axis] : 0);
  };
  const int64_t rows = shape[own_axis(attention)];
  const int64_t step = shape[walked_axis(attention)];
  return (rows * (width(tiles.own) + tiles.weights * step) + 2 * step * width(tiles.walked)) *
         byte_size(load_of(tiles.own[0])->dtype);
}

}  // namespace gradplan::codegen::cuda

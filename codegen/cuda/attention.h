#pragma once

#include "codegen/cuda/machine.h"
#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cuda {

/// Each warp makes this many rows of attention's results.
constexpr int64_t kAttentionWarpRows = 16;

/// Merges the stages that need the same scores: a norm with its output, which is then made in one pass, and
/// the gradients of the keys and the values.
void pair_attention(std::vector<Stage>& stages);

/// Gives the stage the largest block shape whose tiles fit in shared memory and in registers.
void choose_attention_shape(Stage& stage, const Machine& machine);

/// The operands in shared memory, by their roles: the first of each pair makes the scores, and the second,
/// unless it is null, the scores' cotangents.
struct AttentionTiles {
  std::array<const Expr*, 2> own{};  ///< The block's own rows, which stay.
  std::array<const Expr*, 2>
      walked{};  ///< Two steps of each, in turn. The second is also what the weights sum.
  int64_t weights =
      0;  ///< How many tiles hold a step's weights, or their cotangents. 16-bit ones stay in registers.
};
AttentionTiles tiles_of(const Stage& attention);

/// The shared memory for those.
int64_t attention_bytes(const Stage& attention);

}  // namespace gradplan::codegen::cuda

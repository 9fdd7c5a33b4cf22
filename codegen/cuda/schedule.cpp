#include "codegen/cuda/schedule.h"

#include <algorithm>

#include "codegen/cuda/library_product.h"
#include "codegen/kernel/form_kernels.h"
#include "codegen/kernel/loops.h"
#include "codegen/kernel/tiling.h"
#include "codegen/kernel/walk.h"

namespace gradplan::codegen::cuda {
namespace {

using passes::kCudaTraits;

constexpr int64_t kMaxBlockThreads = 256;
// Each thread does a few light points, or one contraction result.
constexpr int64_t kPointsPerBlock = 4 * kMaxBlockThreads;
// Halving can double this once more, and still stay within a grid's limit.
constexpr int64_t kMaxBlocks = int64_t{1} << 28;

int64_t results_in(const Stage& stage, const ir::Ints& extents) {
  int64_t count = 1;
  for (size_t axis = 0; axis < extents.size(); ++axis) count *= stage.axes[axis].reduced ? 1 : extents[axis];
  return count;
}

int64_t blocks_wanted(const Kernel& kernel) {
  int64_t blocks = 1;
  for (const Stage& stage : kernel.stages) {
    const int64_t results = results_in(stage, step_extents(kernel, stage));
    // A block with fewer results than warps would leave some idle.
    const int64_t light =
        std::min(stage.points() / kPointsPerBlock, results / (kMaxBlockThreads / kWarpThreads));
    blocks = std::max(blocks, stage.is_contraction ? results / kMaxBlockThreads : light);
  }
  return std::min(blocks, kMaxBlocks);
}

}  // namespace

void schedule(Program& program, std::vector<Stage> stages) {
  form_kernels(program, std::move(stages), kCudaTraits,
               [&](const Stage& stage) { return match_library_product(program, stage).has_value(); });
  const std::vector<bool> is_private = find_private_buffers(program);
  for (Kernel& kernel : program.kernels) {
    if (kernel.mark()) continue;
    if (const auto match =
            kernel.stages.size() == 1 ? match_library_product(program, kernel.stages[0]) : std::nullopt) {
      kernel.product = match->product;
      kernel.product_arguments = match->operands;
    }
    choose_tiles(program, kernel, blocks_wanted(kernel), kCudaTraits);
    move_to_scratch(program, kernel, is_private, kCudaTraits.max_tile_bytes);
  }
}

bool reduces_by_warp(Program& program, const Kernel& kernel, const Stage& stage) {
  if (stage.walk) return is_scatter(stage) || mostly_sifts(stage);
  const ir::Ints extents = step_extents(kernel, stage);
  const int64_t results = results_in(stage, extents);
  if (element_count(extents) / results < kWarpThreads) return false;
  // Neighbouring threads should read neighbouring elements, and there must be work for all of them.
  return results < kWarpThreads ||
         (!stage.is_contraction && stage_loops(program, stage, extents).back().reduced);
}

int64_t block_threads(Program& program, const Kernel& kernel) {
  int64_t threads = 1;
  for (const Stage& stage : kernel.stages) {
    const int64_t results = results_in(stage, step_extents(kernel, stage));
    threads = std::max(threads, results * (reduces_by_warp(program, kernel, stage) ? kWarpThreads : 1));
  }
  return std::min(round_up(threads, kWarpThreads), kMaxBlockThreads);
}

}  // namespace gradplan::codegen::cuda

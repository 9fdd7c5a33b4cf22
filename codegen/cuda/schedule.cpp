#include "codegen/cuda/schedule.h"

#include <algorithm>

#include "codegen/cuda/attention.h"
#include "codegen/cuda/bank_conflicts.h"
#include "codegen/cuda/block_product.h"
#include "codegen/cuda/block_stages.h"
#include "codegen/cuda/pad_rows.h"
#include "codegen/cuda/small_loops.h"
#include "codegen/cuda/sort_scatters.h"
#include "codegen/cuda/thread_map.h"
#include "codegen/cuda/transposes.h"
#include "codegen/kernel/attention_stage.h"
#include "codegen/kernel/form_kernels.h"
#include "codegen/kernel/partial_results.h"
#include "codegen/kernel/scatter_sort.h"
#include "codegen/kernel/tiling.h"

namespace gradplan::codegen::cuda {
namespace {

constexpr int64_t kMaxThreads = 256;
// A block that has the GPU to itself takes as many as still leaves each 128 registers.
constexpr int64_t kMaxLoopThreads = 512;
constexpr int64_t kLongRowThreads = 8 << 10;
constexpr int64_t kPointsPerThread = 4;
// Small blocks fill the GPU sooner, and large ones spread their fixed costs.
constexpr int64_t kMinBlockPoints = 1 << 10;
constexpr int64_t kMaxBlockPoints = 1 << 12;
constexpr int64_t kBlocksPerMultiprocessor = 8;
constexpr int64_t kPartialBlocks = 4;
// Tiles are halved until there are this many, which may give twice as many. That still fits a grid.
constexpr int64_t kMaxBlocks = int64_t{1} << 28;
// Two blocks of this size fit on an A100's multiprocessor.
constexpr int64_t kModestSharedBytes = 80 << 10;
// Scratch may go this far beyond that, to spread over the banks.
constexpr int64_t kPaddingBytes = 2 << 10;
// Each adds to the time that compiling and loading take.
constexpr size_t kMaxOtherTilings = 2;

int64_t blocks_wanted(const Kernel& kernel, const Machine& machine) {
  int64_t blocks = 1;
  for (const Stage& stage : kernel.stages) {
    const int64_t filling =
        std::min(stage.points() / kMinBlockPoints, machine.multiprocessors * kBlocksPerMultiprocessor);
    // A block that reduces pays for combining its threads' results.
    const int64_t full = kMaxBlockPoints * (std::ranges::any_of(stage.axes, &Axis::reduced) ? 2 : 1);
    blocks = std::max({blocks, filling, stage.points() / full});
  }
  // Each further block would add to the partial results.
  for (const Stage& stage : kernel.stages) {
    if (!stage.is_partial) continue;
    const int64_t filling =
        std::min(stage.points() / kMaxBlockPoints, machine.multiprocessors * kPartialBlocks);
    blocks =
        std::min(blocks, std::max({filling, stage.points() / machine.traits.max_serial_terms, int64_t{1}}));
  }
  return std::min(blocks, kMaxBlocks);
}

int64_t threads_wanted(const Kernel& kernel) {
  const Stage& first = kernel.stages[0];
  if (first.is<Attention>()) return first.block_shape[own_axis(first)] / kAttentionWarpRows * kWarpThreads;
  if (first.block_product() != nullptr)
    return first.block_product()->row_warps * first.block_product()->column_warps * kWarpThreads;
  int64_t threads = kWarpThreads;
  for (const Stage& stage : kernel.stages) {
    const ir::Ints extents = step_extents(kernel, stage);
    if (has_runs(stage)) {
      threads = std::max(threads, element_count(extents_with_mean_run(stage, extents)));
      continue;
    }
    const int64_t points =
        element_count(stage.is<Scatter, Sort>() ? extents_of_results(stage, extents) : extents);
    threads = std::max(threads, points / kPointsPerThread);
    if (stage.is<Scatter, Sort>()) {
      const int64_t lines = std::min(element_count(extents_across_lines(stage, extents)), kMaxThreads);
      threads = std::max(threads, lines * (takes_a_warp(stage) ? kWarpThreads : 1));
    }
  }
  // Fewer blocks at once keep their long rows in cache from one pass to the next.
  const bool has_long_rows = kernel.stages.size() > 1 && threads >= kLongRowThreads &&
                             std::ranges::none_of(kernel.stages, &Stage::is_partial);
  return std::min(power_of_two_for(threads),
                  first.is<LoopMark>() || has_long_rows ? kMaxLoopThreads : kMaxThreads);
}

void tile_as_block(Kernel& kernel) {
  const Stage& first = kernel.stages[0];
  for (int64_t i = 0; i < std::ssize(kernel.grid); ++i) {
    GridAxis& axis = kernel.grid[i];
    axis.tile = axis.step = std::min(first.block_shape[first.axis_on(i)], axis.extent);
  }
}

/// Chooses the kernel's tiles and threads, and what it keeps in shared memory.
void lay_out(Program& program, Kernel& kernel, std::vector<bool>& is_private, PartialRows& partial_rows,
             const Machine& machine) {
  if (kernel.stages[0].block_shape.empty()) {
    choose_tiles(program, kernel, blocks_wanted(kernel, machine), machine.traits);
  } else {
    tile_as_block(kernel);
    keep_results_in_scratch(program, kernel);
    for (const Store& store : kernel.stages[0].stores) is_private[store.buffer] = false;
  }
  partial_rows.written_by(kernel);
  kernel.threads = threads_wanted(kernel);
  const auto room = [&] {
    const int64_t used = scratch_layout(program, kernel).bytes + exchange_bytes(kernel, kernel.threads);
    return std::clamp<int64_t>(kModestSharedBytes - used, 0, machine.traits.max_tile_bytes);
  };
  move_to_scratch(program, kernel, is_private, room());
  transpose_through_scratch(program, kernel, room());
  avoid_bank_conflicts(program, kernel, room() + kPaddingBytes);
}

/// A contraction's kernel before it is laid out, from which it can be laid out again with other tiles.
class Draft {
 public:
  Draft(Program& program, Kernel kernel) : program_(program), kernel_(std::move(kernel)) {
    for (const plan::Argument& argument : arguments(program, kernel_))
      buffers_[argument.buffer] = program.buffers[argument.buffer];
  }

  /// Nothing if it cannot take the place of `first`, which is the same kernel as it was first laid out.
  std::optional<Kernel> with(const Tiling& tiling, const Kernel& first, const Machine& machine) {
    Kernel kernel = kernel_;
    tiling.apply_to(kernel.stages[0]);
    tile_as_block(kernel);
    if (!covers_axes_off_the_grid(kernel.stages[0]) || !has_same_partial_rows(kernel, first))
      return std::nullopt;
    std::vector<bool> is_private = take_own_scratch(kernel);
    PartialRows partial_rows(program_);
    lay_out(program_, kernel, is_private, partial_rows, machine);
    if (arguments(program_, kernel).size() != arguments(program_, first).size() ||
        shared_bytes(program_, kernel) > kMaxSharedBytes)
      return std::nullopt;
    return kernel;
  }

 private:
  /// An epilogue may have taken an axis off the grid, since the first tiling held all of it.
  static bool covers_axes_off_the_grid(const Stage& contraction) {
    return std::ranges::equal(contraction.axes, contraction.block_shape,
                              [](const Axis& axis, int64_t covered) {
                                return axis.reduced || axis.grid_axis != kNone || covered >= axis.extent;
                              });
  }

  static bool has_same_partial_rows(const Kernel& kernel, const Kernel& first) {
    return std::ranges::all_of(kernel.stages, [&](const Stage& stage) {
      return !stage.is_partial || std::ranges::all_of(stage.axes, [&](const Axis& axis) {
        return !axis.reduced || axis.grid_axis == kNone ||
               kernel.grid[axis.grid_axis].tile == first.grid[axis.grid_axis].tile;
      });
    });
  }

  /// Replaces the buffers that have become scratch with new ones, as they were before, and marks those.
  std::vector<bool> take_own_scratch(Kernel& kernel) {
    std::map<BufferId, BufferId> own;
    for (const auto& [id, buffer] : buffers_)
      own[id] = program_.buffers[id].is_scratch ? program_.add_buffer(buffer) : id;
    Substitution rename(program_.pool);
    rename.on_load = [&](const Expr* load) {
      return program_.load(own.at(load->number), load->indices, load->guard());
    };
    for (Stage& stage : kernel.stages) {
      stage.substitute(rename);
      for (Store& store : stage.stores) store.buffer = own.at(store.buffer);
    }
    std::vector<bool> is_new(program_.buffers.size());
    for (const auto& [id, renamed] : own) is_new[renamed] = renamed != id;
    return is_new;
  }

  Program& program_;
  Kernel kernel_;
  std::map<BufferId, Buffer> buffers_;
};

}  // namespace

void schedule(Program& program, std::vector<Stage> stages, const Machine& machine) {
  sort_scatters(program, stages, machine);
  choose_small_loops(stages, machine);
  pad_rows(program, stages);
  const WaysByResult all_ways = prepare_block_stages(program, stages, machine);
  const auto ways_of = [&](const Kernel& kernel) -> const OtherWays* {
    const std::vector<Store>& stores = kernel.stages[0].stores;
    return !stores.empty() && all_ways.contains(stores[0].buffer) ? &all_ways.at(stores[0].buffer) : nullptr;
  };
  form_kernels(program, std::move(stages), machine.traits, [&](const Kernel& kernel) {
    const OtherWays* ways = ways_of(kernel);
    return ways != nullptr && ways->library && ways->library->call.is_whole;
  });
  close_small_loops(program);
  std::vector<bool> is_private = find_private_buffers(program);
  PartialRows partial_rows(program);
  for (Kernel& kernel : program.kernels) {
    if (!kernel.has_code()) continue;
    partial_rows.read_by(kernel);
    const OtherWays* ways = ways_of(kernel);
    if (ways == nullptr) {
      lay_out(program, kernel, is_private, partial_rows, machine);
      continue;
    }
    Draft draft(program, kernel);
    lay_out(program, kernel, is_private, partial_rows, machine);
    for (auto tiling = ways->tilings.begin();
         tiling != ways->tilings.end() && kernel.tilings.size() < kMaxOtherTilings; ++tiling) {
      if (std::optional<Kernel> other = draft.with(*tiling, kernel, machine))
        kernel.tilings.push_back(std::move(*other));
    }
    if (ways->library) add_library_call(program, kernel, *ways->library, machine);
  }
}

int64_t shared_bytes(const Program& program, const Kernel& kernel) {
  int64_t most = 0;
  for (const Kernel& part : kernel.each_part()) {
    const Stage& first = part.stages[0];
    const int64_t operands = first.is<Attention>()              ? attention_bytes(first)
                             : first.block_product() != nullptr ? operand_bytes(first)
                                                                : 0;
    most = std::max(
        {most, operands, scratch_layout(program, part).bytes + exchange_bytes(part, kernel.threads)});
  }
  return most;
}

}  // namespace gradplan::codegen::cuda

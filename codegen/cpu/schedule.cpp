#include "codegen/cpu/schedule.h"

#include <algorithm>
#include <utility>

#include "codegen/cpu/blocking.h"
#include "codegen/cpu/operand_packing.h"
#include "codegen/cpu/radix_sort.h"
#include "codegen/cpu/register_tile.h"
#include "codegen/cpu/skew_planes.h"
#include "codegen/kernel/form_kernels.h"
#include "codegen/kernel/loops.h"
#include "codegen/kernel/tiling.h"
#include "ir/axes.h"
#include "ir/ops.h"

namespace gradplan::codegen::cpu {
namespace {

// Light kernels are cut finer than contractions, since that costs them nothing.
constexpr int64_t kMaxLightTiles = 64;

/// The parallel axes of a contraction, with its vector axis last.
ir::Ints result_axes(const Stage& stage) {
  ir::Ints axes = ir::axis_range(0, std::ssize(stage.axes));
  std::erase_if(axes, [&](int64_t axis) {
    return stage.axes[axis].reduced || axis == stage.register_tile()->vector_axis;
  });
  axes.push_back(stage.register_tile()->vector_axis);
  return axes;
}

class Scheduler {
 public:
  Scheduler(Program& program, const Machine& machine)
      : program_(program), machine_(machine), is_private_(find_private_buffers(program)) {}

  void schedule(Kernel kernel) {
    if (kernel.stages[0].is<Contraction>()) {
      schedule_contraction(std::move(kernel));
      return;
    }
    const int64_t tiles = std::clamp<int64_t>(work(kernel) / machine_.traits.small_work, 1, kMaxLightTiles);
    choose_tiles(program_, kernel, tiles, machine_.traits);
    move_to_scratch(program_, kernel, is_private_, machine_.l2_bytes);
    add_room_for_radix_sorts(program_, kernel);
    program_.kernels.push_back(std::move(kernel));
  }

 private:
  /// Sends the contraction's results to a new buffer, with `parts` of them for each point and the vector axis
  /// innermost. Returns the stage that adds those up into the old one.
  Stage redirect(Stage& contraction, int64_t parts, const Index& part, const char* suffix) {
    Store& store = contraction.stores[0];
    Stage gather{.label = parts > 1 ? "reduce_sum" : "copy", .origin = contraction.origin};
    Substitution onto_gather(program_.pool);
    onto_gather.axes.resize(contraction.axes.size());
    Shape shape{parts};
    Indices written{part};
    Indices read{program_.add_axis(gather, {parts, true})};
    for (const int64_t axis : result_axes(contraction)) {
      shape.push_back(contraction.axes[axis].extent);
      written.push_back(program_.pool.axis(axis, shape.back()));
      read.push_back(onto_gather.axes[axis] = program_.add_axis(gather, contraction.axes[axis]));
    }
    const BufferId buffer = program_.add_temporary(program_.buffers[store.buffer].name + suffix,
                                                   {store.value->dtype, shape}, contraction.origin);
    is_private_.resize(program_.buffers.size());
    is_private_[buffer] = parts == 1;
    gather.stores.push_back({store.buffer, onto_gather(store.indices), program_.load(buffer, read),
                             parts > 1 ? &ir::kAdd : nullptr});
    store.buffer = buffer;
    store.indices = std::move(written);
    return gather;
  }

  /// Gives the grid the blocking's sizes. The reduced axes that it cuts join the grid at the front.
  static void apply(const Blocking& blocking, Kernel& kernel) {
    std::vector<GridAxis> reduced;
    std::vector<Axis>& axes = kernel.stages[0].axes;
    ir::Ints cut;
    for (int64_t i = 0; i < std::ssize(axes); ++i) {
      const GridAxis sizes{axes[i].extent, blocking.tile[i], blocking.step[i]};
      if (axes[i].grid_axis != kNone) {
        kernel.grid[axes[i].grid_axis] = sizes;
      } else if (axes[i].reduced && sizes.step < sizes.extent) {
        reduced.push_back(sizes);
        cut.push_back(i);
        if (sizes.step < sizes.tile) kernel.looped_stages = 1;
      }
    }
    for (Stage& stage : kernel.stages) {
      for (Axis& axis : stage.axes) axis.grid_axis += axis.grid_axis != kNone ? std::ssize(cut) : 0;
    }
    for (int64_t i = 0; i < std::ssize(cut); ++i) axes[cut[i]].grid_axis = i;
    kernel.grid.insert(kernel.grid.begin(), reduced.begin(), reduced.end());
  }

  void schedule_contraction(Kernel kernel) {
    const Store& result = kernel.stages[0].stores[0];
    if (stride_along(program_.address(result.buffer, result.indices),
                     kernel.stages[0].register_tile()->vector_axis) != 1) {
      Stage transposing = redirect(kernel.stages[0], 1, 0, ".transposed");
      kernel.stages.insert(kernel.stages.begin() + 1, std::move(transposing));
    }
    const SecondFactors seconds = pair_terms(program_, kernel.stages[0]);
    const Blocking blocking = choose_blocking(program_, kernel, machine_);
    Kernel finish = kernel;
    apply(blocking, kernel);

    Stage& contraction = kernel.stages[0];
    const auto split = std::ranges::find_if(contraction.axes, [&](const Axis& axis) {
      return axis.reduced && axis.grid_axis != kNone && kernel.grid[axis.grid_axis].tiles() > 1;
    });
    const bool is_split = split != contraction.axes.end();
    if (is_split) {
      const GridAxis& axis = kernel.grid[split->grid_axis];
      const Index part = program_.pool.quotient(program_.origin(kernel, split->grid_axis), axis.tile);
      Stage sum = redirect(finish.stages[0], axis.tiles(), part, ".partial");
      contraction.stores = finish.stages[0].stores;
      finish.stages[0] = std::move(sum);
      kernel.stages.resize(1);
    }
    move_to_scratch(program_, kernel, is_private_, 2 * machine_.l2_bytes);
    add_room_for_radix_sorts(program_, kernel);
    if (std::optional<Stage> shared = pack_operands(program_, kernel, seconds))
      schedule(kernel_of(program_, std::move(*shared)));
    program_.kernels.push_back(std::move(kernel));
    if (is_split) schedule(std::move(finish));
  }

  Program& program_;
  const Machine& machine_;
  std::vector<bool> is_private_;
};

}  // namespace

void schedule(Program& program, std::vector<Stage> stages, const Machine& machine) {
  for (Stage& stage : stages) {
    if (stage.is<Contraction>()) choose_register_tile(program, stage, machine);
  }
  form_kernels(program, std::move(stages), machine.traits);
  Scheduler scheduler(program, machine);
  for (Kernel& kernel : std::exchange(program.kernels, {})) scheduler.schedule(std::move(kernel));
  skew_planes(program);
}

}  // namespace gradplan::codegen::cpu

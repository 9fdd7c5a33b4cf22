#include "codegen/cpu/schedule.h"

#include <algorithm>
#include <set>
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
constexpr int64_t kLightTiles = 64;
// With this many of `small_work`, still more tiles even out the cores' shares.
constexpr int64_t kHeavyWork = 1024;
constexpr int64_t kHeavyTiles = 128;
constexpr int64_t kTilesPerThread = 4;
// Packed operands may add one part in this many to the memory that a loop works on.
constexpr int64_t kHoistedShare = 8;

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

  void schedule_all() {
    std::vector<Kernel> kernels = std::exchange(program_.kernels, {});
    for (size_t i = 0; i < kernels.size(); ++i) {
      const std::optional<LoopMark> mark = kernels[i].mark();
      if (mark && mark->opens) loops_.push_back(open_loop(std::span(kernels).subspan(i)));
      if (mark && !mark->opens) loops_.pop_back();
      schedule(std::move(kernels[i]));
    }
  }

 private:
  struct OpenLoop {
    int64_t mark = 0;  ///< Its place among the scheduled kernels.
    std::set<BufferId> written;
    int64_t room = 0;  ///< The bytes left for packed operands that last through the loop.
  };

  /// `kernels` start with its mark.
  OpenLoop open_loop(std::span<const Kernel> kernels) const {
    OpenLoop loop{.mark = std::ssize(program_.kernels)};
    std::set<BufferId> touched;
    int64_t depth = 0;
    for (const Kernel& kernel : kernels) {
      if (kernel.mark()) depth += kernel.mark()->opens ? 1 : -1;
      if (depth == 0) break;
      for (const plan::Argument& argument : arguments(program_, kernel)) {
        const BufferId id = argument.buffer;
        if (argument.access != plan::Access::read) loop.written.insert(id);
        const Buffer& buffer = program_.buffers[id];
        if (buffer.space == plan::Space::arena && touched.insert(id).second)
          loop.room += buffer.bytes() / kHoistedShare;
      }
    }
    loop.room = std::min(loop.room, static_cast<int64_t>(machine_.traits.cache_bytes));
    return loop;
  }

  /// Packs the contraction's operands, and a vector operand that no trip changes before the loop.
  void pack(Kernel& kernel, const SecondFactors& seconds) {
    const BufferId source = kernel.stages[0].stores[0].value->operands[1]->number;
    const bool hoists = !loops_.empty() && !loops_.back().written.contains(source) &&
                        program_.buffers[source].bytes() <= loops_.back().room;
    std::optional<Stage> shared = pack_operands(program_, kernel, seconds, hoists);
    if (!shared) return;
    const int64_t bytes = program_.buffers[shared->stores[0].buffer].bytes();
    schedule(kernel_of(program_, std::move(*shared)));
    if (!hoists) return;
    loops_.back().room -= bytes;
    std::rotate(program_.kernels.begin() + loops_.back().mark++, program_.kernels.end() - 1,
                program_.kernels.end());
  }

  int64_t wanted_tiles(const Kernel& kernel) const {
    const int64_t most = useful_tiles(kernel, machine_);
    const int64_t general = most < kHeavyWork ? kLightTiles : kHeavyTiles;
    if (has_sums_in_vectors(kernel)) return std::min(most, general);
    // Each tile of a scatter tests all of its terms.
    if (main_stage(kernel).is<Scatter>()) return std::min(most, machine_.threads);
    return std::min(most, std::max(general, kTilesPerThread * machine_.threads));
  }

  void schedule(Kernel kernel) {
    if (kernel.stages[0].is<Contraction>()) {
      schedule_contraction(std::move(kernel));
      return;
    }
    choose_tiles(program_, kernel, wanted_tiles(kernel), machine_.traits);
    move_to_scratch(program_, kernel, is_private_, machine_.l2_bytes);
    add_room_for_radix_sorts(program_, kernel);
    program_.kernels.push_back(std::move(kernel));
  }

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
    for (const int64_t axis : blocking.planes) {
      Axis& plane = kernel.stages[0].axes[axis];
      plane.grid_axis = std::ssize(kernel.grid);
      kernel.grid.push_back({plane.extent, plane.extent, 1});
      kernel.looped_stages = 1;
    }
    pack(kernel, seconds);
    program_.kernels.push_back(std::move(kernel));
    if (is_split) schedule(std::move(finish));
  }

  Program& program_;
  const Machine& machine_;
  std::vector<bool> is_private_;
  std::vector<OpenLoop> loops_;
};

}  // namespace

void schedule(Program& program, std::vector<Stage> stages, const Machine& machine) {
  for (Stage& stage : stages) {
    if (stage.is<Contraction>()) choose_register_tile(program, stage, machine);
  }
  form_kernels(program, std::move(stages), machine.traits);
  Scheduler(program, machine).schedule_all();
  skew_planes(program);
}

}  // namespace gradplan::codegen::cpu

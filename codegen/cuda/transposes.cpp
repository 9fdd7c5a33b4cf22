#include "codegen/cuda/transposes.h"

#include <algorithm>
#include <map>

#include "codegen/cuda/thread_map.h"
#include "ir/axes.h"

namespace gradplan::codegen::cuda {
namespace {

// Up to this step, neighbouring threads still share sectors. And a shorter run would not fill one.
constexpr int64_t kSectorElements = 8;

class Transposer {
 public:
  Transposer(Program& program, const Kernel& kernel, Stage& stage, int64_t& bytes_left)
      : program_(program),
        kernel_(kernel),
        stage_(stage),
        extents_(step_extents(kernel, stage)),
        bytes_left_(bytes_left) {}

  void add_to(std::vector<Stage>& stages) {
    const std::vector<Traffic> traffic = traffic_of(program_, stage_);
    leader_ = leading_access(stage_, traffic).address;
    std::map<const Expr*, const Expr*> staged;
    std::vector<Stage> after;
    for (const Traffic& access : traffic) {
      const int64_t own = outvoted_axis(access);
      // Scratch needs no copy, only other strides.
      if (own == kNone || program_.buffers[access.buffer].is_scratch ||
          (access.load == nullptr && stage_.stores[access.store].combine != nullptr))
        continue;
      Stage copy{.label = "transpose", .origin = stage_.origin, .axes = stage_.axes};
      const Expr* scratch = add_scratch(access, copy);
      if (scratch == nullptr) continue;
      if (access.load != nullptr) {
        copy.stores = {{scratch->number, scratch->indices, access.load}};
        staged[access.load] = scratch;
        stages.push_back(std::move(copy));
      } else {
        Store& store = stage_.stores[access.store];
        copy.stores = {{store.buffer, store.indices, scratch}};
        store = {scratch->number, scratch->indices, store.value};
        after.push_back(std::move(copy));
      }
    }
    Substitution substitution(program_.pool);
    substitution.on_load = [&](const Expr* load) { return staged.contains(load) ? staged[load] : load; };
    if (!staged.empty()) stage_.substitute(substitution);
    stages.push_back(std::move(stage_));
    std::ranges::move(after, std::back_inserter(stages));
  }

 private:
  int64_t contiguous_axis(const Index& address) const {
    for (int64_t axis = 0; axis < std::ssize(extents_); ++axis) {
      if (extents_[axis] > 1 && stride_along(address, axis) == 1) return axis;
    }
    return kNone;
  }

  /// The access's own contiguous axis, if to follow the leader would scatter it.
  int64_t outvoted_axis(const Traffic& access) const {
    const int64_t led = contiguous_axis(leader_);
    const int64_t own = contiguous_axis(access.address);
    if (!access.is_large || led == kNone || own == kNone || !access.address.is_affine() ||
        std::abs(stride_along(access.address, led).value_or(0)) < kSectorElements)
      return kNone;
    return contiguous_run(access.address, extents_) >= kSectorElements ? own : kNone;
  }

  /// The load of a new tile for the access. Leaves `copy` only the axes that it needs.
  const Expr* add_scratch(const Traffic& access, Stage& copy) {
    const Buffer& buffer = program_.buffers[access.buffer];
    Buffer scratch{.name = buffer.name + ".transposed",
                   .type = {buffer.type.dtype},
                   .is_scratch = true,
                   .origin = buffer.origin};
    ir::Ints axes;
    for (int64_t axis = 0; axis < std::ssize(extents_); ++axis) {
      copy.axes[axis].reduced = false;
      if (access.load != nullptr ? depends_on_axis(access.load, axis)
                                 : depends_on_axis(access.address, axis)) {
        axes.push_back(axis);
      } else {
        copy.axes[axis] = {};
      }
    }
    scratch.type.shape = ir::pick(extents_, axes);
    scratch.strides = row_major_strides(scratch.type.shape);
    Indices at;
    for (const int64_t axis : axes) {
      const auto [extent, reduced, grid_axis] = stage_.axes[axis];
      at.push_back(program_.pool.axis(axis, extent) -
                   (grid_axis != kNone ? program_.origin(kernel_, grid_axis) : Index()));
    }
    if (scratch.bytes() > bytes_left_) return nullptr;
    bytes_left_ -= scratch.bytes();
    return program_.load(program_.add_buffer(std::move(scratch)), at);
  }

  Program& program_;
  const Kernel& kernel_;
  Stage& stage_;
  ir::Ints extents_;
  int64_t& bytes_left_;
  Index leader_;
};

}  // namespace

void transpose_through_scratch(Program& program, Kernel& kernel, int64_t max_bytes) {
  std::vector<Stage> stages;
  for (Stage& stage : kernel.stages) {
    if (stage.is<Scatter, Sort, LoopMark>() || !stage.block_shape.empty()) {
      stages.push_back(std::move(stage));
    } else {
      Transposer(program, kernel, stage, max_bytes).add_to(stages);
    }
  }
  kernel.stages = std::move(stages);
}

}  // namespace gradplan::codegen::cuda

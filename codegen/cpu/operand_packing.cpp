#include "codegen/cpu/operand_packing.h"

#include <algorithm>

#include "codegen/cpu/blocking.h"
#include "codegen/kernel/loops.h"
#include "ir/axes.h"
#include "ir/ops.h"

namespace gradplan::codegen::cpu {
namespace {

// A copy pays for itself only if the tile reads it more often than this.
constexpr int64_t kMinReuse = 2;

/// Whether two axes move along one dimension, so that a dense copy would repeat elements.
bool has_windows(const Expr* load) {
  return std::ranges::any_of(load->indices, [](const Index& index) { return index.terms.size() > 1; });
}

class Packer {
 public:
  Packer(Program& program, Kernel& kernel)
      : program_(program),
        kernel_(kernel),
        stage_(kernel.stages[0]),
        extents_(step_extents(kernel, stage_)),
        vector_axis_(stage_.register_tile()->vector_axis),
        width_(stage_.register_tile()->panel()),
        reduction_(reduction_order(program, stage_)) {}

  const Expr* broadcast_operand(const Expr* load, const Expr* second) {
    second_ = second;
    const bool guarded = load->guard() != nullptr;
    if (wants_box(load)) return pack_box(load, kNone);
    if (is_narrow(load->dtype)) return pack_dense(load, in_memory_order(load), true);
    const bool reused = extents_[vector_axis_] > width_ && !depends_on_axis(load, vector_axis_);
    if (!guarded && (pitch_bytes(program_, stage_, load) <= kMaxPitchBytes || !reused)) return load;
    ir::Ints axes = reduction_;
    const ir::Ints rows = parallel_axes_of(load);
    axes.insert(axes.end(), rows.begin(), rows.end());
    return pack_dense(load, axes, true);
  }

  const Expr* vector_operand(const Expr* load, const Expr* second, bool shares_copy) {
    second_ = second;
    const auto steps_by_one = [&](const Index& index) { return stride_along(index, vector_axis_) == 1; };
    const int64_t dimension = std::ranges::find_if(load->indices, steps_by_one) - load->indices.begin();
    if (dimension < std::ssize(load->indices) && wants_box(load)) return pack_box(load, dimension);

    int64_t sharing_tiles = 1;
    int64_t rows = 1;
    for (int64_t i = 0; i < std::ssize(stage_.axes); ++i) {
      if (depends_on_axis(load, i) || stage_.axes[i].reduced) continue;
      sharing_tiles *= ceil_div(stage_.axes[i].extent, extents_[i]);
      rows *= extents_[i];
    }
    const RegisterTile& registers = *stage_.register_tile();
    const bool contiguous =
        load->guard() == nullptr && stride_along(program_.address(load), vector_axis_) == 1;
    const bool reused = rows > kMinReuse * registers.inner.count * registers.outer.count;
    if (contiguous && !is_narrow(load->dtype) &&
        (pitch_bytes(program_, stage_, load) <= kMaxPitchBytes || !reused))
      return load;

    ir::Ints axes = parallel_axes_of(load);
    std::erase(axes, vector_axis_);
    axes.push_back(vector_axis_);
    axes.insert(axes.end(), reduction_.begin(), reduction_.end());
    // A plain copy is cheap enough to repeat, and then takes no room in the arena.
    return pack_dense(load, axes,
                      !shares_copy && (contiguous || load->guard() != nullptr || sharing_tiles == 1));
  }

  std::vector<Stage> own_copies;
  std::optional<Stage> shared_copy;

 private:
  bool wants_box(const Expr* load) const {
    return (load->guard() != nullptr || (is_narrow(load->dtype) && has_windows(load))) &&
           has_compact_box(load, extents_);
  }

  ir::Ints parallel_axes_of(const Expr* load) const {
    ir::Ints axes = in_memory_order(load);
    std::erase_if(axes, [&](int64_t axis) { return stage_.axes[axis].reduced; });
    return axes;
  }

  /// The axes along which the load moves, from the largest stride.
  ir::Ints in_memory_order(const Expr* load) const {
    const Index address = program_.address(load);
    ir::Ints axes = ir::axis_range(0, std::ssize(stage_.axes));
    std::erase_if(axes, [&](int64_t axis) { return !depends_on_axis(load, axis); });
    std::ranges::stable_sort(axes, std::greater<>(),
                             [&](int64_t axis) { return std::abs(stride_along(address, axis).value_or(0)); });
    return axes;
  }

  Index origin_of(int64_t axis) {
    const int64_t grid_axis = stage_.axes[axis].grid_axis;
    return grid_axis == kNone ? Index() : program_.origin(kernel_, grid_axis);
  }

  DType packed_type(const Expr* load) const { return packed_element(program_.pool, load, second_)->dtype; }

  BufferId add_copy(const Expr* load, const Shape& shape, const ir::Ints& layout, bool is_scratch) {
    const BufferId copy = program_.add_temporary(program_.buffers[load->number].name + ".packed",
                                                 {packed_type(load), shape}, stage_.origin, layout);
    program_.buffers[copy].is_scratch = is_scratch;
    return copy;
  }

  /// Copies the box that a step reads, with zeros for what lies outside the buffer. Overlapping windows share
  /// their elements, so this is far smaller than a row for each window.
  const Expr* pack_box(const Expr* load, int64_t innermost) {
    const Buffer source = program_.buffers[load->number];
    const Shape box = box_of(load, extents_);
    ir::Ints layout = source.layout();
    if (std::erase(layout, innermost) > 0) layout.push_back(innermost);
    const BufferId copy = add_copy(load, box, layout, true);

    Stage stage{.label = "pack", .origin = stage_.origin};
    Indices to;
    Indices from;
    Indices relative;
    for (size_t dimension = 0; dimension < box.size(); ++dimension) {
      const Index& index = load->indices[dimension];
      Index corner = index.constant;
      for (const auto& [axis, coefficient] : index.terms) {
        corner = corner +
                 (origin_of(axis->number) + (coefficient < 0 ? extents_[axis->number] - 1 : 0)) * coefficient;
      }
      to.push_back(program_.add_axis(stage, {box[dimension]}));
      from.push_back(corner + to.back());
      relative.push_back(index - corner);
    }
    const auto fetch = [&](const Expr* factor) -> const Expr* {
      if (factor == nullptr) return nullptr;
      Indices at = from;
      const Expr* inside = program_.pool.truth(true);
      for (size_t dimension = 0; dimension < box.size(); ++dimension) {
        at[dimension] = at[dimension] + (factor->indices[dimension] - load->indices[dimension]);
        inside = program_.pool.apply(
            ir::kAnd, DType::boolean,
            {inside, program_.pool.in_range(at[dimension], source.type.shape[dimension])});
      }
      return program_.load(load->number, at, inside);
    };
    const Expr* first = fetch(load);
    stage.stores.push_back({copy, to, packed_element(program_.pool, first, fetch(second_))});
    own_copies.push_back(std::move(stage));
    return program_.load(copy, relative);
  }

  /// Copies the operand with one dimension for each of `axes`, in that order. The vector axis counts panels
  /// there, and a last dimension counts within a panel.
  const Expr* pack_dense(const Expr* load, const ir::Ints& axes, bool per_tile) {
    Stage stage{.label = "pack", .origin = stage_.origin};
    Substitution onto_copy(program_.pool);
    onto_copy.axes.resize(stage_.axes.size());
    Shape shape;
    Indices at;
    std::optional<Index> lane;
    for (const int64_t axis : axes) {
      const Axis& own = stage_.axes[axis];
      onto_copy.axes[axis] = program_.add_axis(stage, {own.extent, false, per_tile ? own.grid_axis : kNone});
      const Index position = program_.pool.axis(axis, own.extent) - (per_tile ? origin_of(axis) : Index());
      const int64_t size = per_tile ? extents_[axis] : own.extent;
      const int64_t panels = ceil_div(size, width_);
      if (axis == vector_axis_) lane = panels > 1 ? program_.pool.remainder(position, width_) : position;
      shape.push_back(axis == vector_axis_ ? panels : size);
      at.push_back(axis != vector_axis_ ? position
                   : panels > 1         ? program_.pool.quotient(position, width_)
                                        : Index());
    }
    if (lane) {
      shape.push_back(width_);
      at.push_back(*lane);
    } else {
      // An odd number of cache lines spreads the rows over every cache set.
      const int64_t line = kCacheLineBytes / byte_size(packed_type(load));
      if (shape.back() > line) shape.back() = (ceil_div(shape.back(), line) | 1) * line;
    }
    const BufferId copy = add_copy(load, shape, {}, per_tile);
    stage.stores.push_back({copy, onto_copy(at), onto_copy(packed_element(program_.pool, load, second_))});
    if (per_tile) {
      own_copies.push_back(std::move(stage));
    } else {
      shared_copy = std::move(stage);
    }
    return program_.load(copy, at);
  }

  Program& program_;
  const Kernel& kernel_;
  const Stage& stage_;
  ir::Ints extents_;
  int64_t vector_axis_;
  int64_t width_;
  ir::Ints reduction_;
  const Expr* second_ = nullptr;  ///< The second factor of the operand at hand, if the terms are paired.
};

}  // namespace

std::optional<Stage> pack_operands(Program& program, Kernel& kernel, const SecondFactors& seconds,
                                   bool shares_copy) {
  Packer packer(program, kernel);
  const Expr*& product = kernel.stages[0].stores[0].value;
  const Expr* broadcast = packer.broadcast_operand(product->operands[0], seconds[0]);
  const Expr* vector = packer.vector_operand(product->operands[1], seconds[1], shares_copy);
  product = program.pool.apply(ir::kMul, product->dtype, {broadcast, vector});
  kernel.stages.insert(kernel.stages.begin(), packer.own_copies.begin(), packer.own_copies.end());
  if (kernel.looped_stages > 0) kernel.looped_stages += std::ssize(packer.own_copies);
  return std::move(packer.shared_copy);
}

}  // namespace gradplan::codegen::cpu

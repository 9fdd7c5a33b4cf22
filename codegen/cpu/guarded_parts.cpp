#include "codegen/cpu/guarded_parts.h"

#include <algorithm>
#include <set>

#include "codegen/cpu/machine.h"
#include "codegen/kernel/loops.h"

namespace gradplan::codegen::cpu {
namespace {

// A stage with fewer points is over before the parts have gained what they cost to compile.
constexpr int64_t kMinPoints = 1 << 13;
// A smaller share of the axis, such as the border of an image, is not worth its own code.
constexpr int64_t kMaxParts = 8;
// A part's contiguous runs must fill a vector.
constexpr int64_t kMinRun = 8;

/// Where the guards along the axis change, from 0 to its extent.
ir::Ints bounds_of_parts(const Stage& stage, int64_t axis) {
  const int64_t extent = stage.axes[axis].extent;
  std::set<int64_t> bounds{0, extent};
  for (const Expr* expr : stage.closure().exprs) {
    if (expr->kind != Expr::Kind::in_range) continue;
    const Index& index = expr->indices[0];
    if (index.terms.size() != 1 || stride_along(index, axis) != 1) continue;
    for (const int64_t bound : {-index.constant, expr->number - index.constant})
      bounds.insert(std::clamp<int64_t>(bound, 0, extent));
  }
  return {bounds.begin(), bounds.end()};
}

bool is_worth_cutting(Program& program, const Stage& stage, int64_t axis, const ir::Ints& bounds) {
  if (bounds.size() <= 2) return false;
  int64_t shortest = bounds.back();
  for (size_t i = 1; i < bounds.size(); ++i) shortest = std::min(shortest, bounds[i] - bounds[i - 1]);
  const Store& store = stage.stores[0];
  const int64_t stride = stride_along(program.address(store.buffer, store.indices), axis).value_or(0);
  return shortest * kMaxParts >= bounds.back() && shortest * std::abs(stride) >= kMinRun;
}

Stage part_of(Program& program, Stage stage, int64_t axis, int64_t start, int64_t stop) {
  stage.axes[axis] = {stop - start};
  Substitution onto_part(program.pool);
  for (int64_t i = 0; i < std::ssize(stage.axes); ++i)
    onto_part.axes.push_back(program.pool.axis(i, stage.axes[i].extent) + (i == axis ? start : 0));
  stage.substitute(onto_part);
  for (Store& store : stage.stores) {
    const int64_t offset = program.address(store.buffer, store.indices).constant;
    if (offset * byte_size(program.buffers[store.buffer].type.dtype) % kCacheLineBytes != 0)
      store.is_streamed = false;
  }
  return stage;
}

}  // namespace

std::vector<Stage> cut_into_parts(Program& program, const Kernel& kernel, const Stage& stage) {
  if (stage.points() < kMinPoints) return {stage};
  const ir::Ints in_step = step_extents(kernel, stage);
  for (int64_t axis = 0; axis < std::ssize(stage.axes); ++axis) {
    if (stage.axes[axis].reduced || in_step[axis] < stage.axes[axis].extent) continue;
    const ir::Ints bounds = bounds_of_parts(stage, axis);
    if (!is_worth_cutting(program, stage, axis, bounds)) continue;
    std::vector<Stage> parts;
    for (size_t i = 1; i < bounds.size(); ++i)
      parts.push_back(part_of(program, stage, axis, bounds[i - 1], bounds[i]));
    return parts;
  }
  return {stage};
}

}  // namespace gradplan::codegen::cpu

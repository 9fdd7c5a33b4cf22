#include "codegen/cuda/split_terms.h"

#include <algorithm>

#include "codegen/kernel/loops.h"
#include "ir/axes.h"
#include "ir/ops.h"

namespace gradplan::codegen::cuda {
namespace {

using ir::Ints;

/// Gives a reduced axis at most `size` positions, and appends a parallel axis that counts such pieces.
void cut_axis(Program& program, Stage& stage, int64_t axis, int64_t size) {
  ExprPool& pool = program.pool;
  const int64_t extent = stage.axes[axis].extent;
  Substitution substitution(pool);
  for (int64_t i = 0; i < std::ssize(stage.axes); ++i)
    substitution.axes.push_back(pool.axis(i, stage.axes[i].extent));
  stage.axes[axis].extent = size;
  const Index position =
      program.add_axis(stage, {ceil_div(extent, size)}) * size + (size > 1 ? pool.axis(axis, size) : Index());
  substitution.axes[axis] = position;
  const Expr* inside = pool.in_range(position, extent);
  substitution.on_load = [&](const Expr* load) {
    const Expr* guard =
        load->guard() != nullptr ? pool.apply(ir::kAnd, DType::boolean, {load->guard(), inside}) : inside;
    return program.load(load->number, load->indices, guard);
  };
  stage.substitute(substitution);
}

Ints by_falling_step(const Index& address, Ints axes) {
  std::ranges::stable_sort(axes, std::greater<>(),
                           [&](int64_t axis) { return std::abs(stride_along(address, axis).value_or(0)); });
  return axes;
}

/// The parallel axes in the order in which the stage makes its results, from the outermost.
Ints result_order(Program& program, const Stage& stage, const std::vector<Loop>& loops) {
  Ints inner;
  if (const BlockProduct* product = stage.block_product()) {
    inner = product->rows.axes;
    inner.insert(inner.end(), product->columns.axes.begin(), product->columns.axes.end());
  } else {
    for (const Loop& loop : loops) {
      if (!loop.reduced) inner.push_back(loop.axis);
    }
  }
  Ints order = ir::other_axes(std::ssize(stage.axes), inner);
  std::erase_if(order, [&](int64_t axis) { return stage.axes[axis].reduced; });
  order = by_falling_step(program.address(stage.stores[0].buffer, stage.stores[0].indices), order);
  order.insert(order.end(), inner.begin(), inner.end());
  return order;
}

}  // namespace

Stage split_terms(Program& program, Stage& contraction, int64_t parts) {
  const int64_t rank = std::ssize(contraction.axes);
  Ints extents;
  for (const Axis& axis : contraction.axes) extents.push_back(axis.extent);
  const std::vector<Loop> loops = stage_loops(program, contraction, extents, ir::axis_range(0, rank));
  const Ints results = result_order(program, contraction, loops);
  Ints terms = contraction.block_product() != nullptr ? contraction.block_product()->terms.axes : Ints();
  for (const Loop& loop : loops) {
    if (loop.reduced && contraction.block_product() == nullptr) terms.push_back(loop.axis);
  }

  for (const int64_t axis : terms) {
    const int64_t covered = contraction.block_shape.empty() ? 1 : contraction.block_shape[axis];
    const int64_t steps = ceil_div(extents[axis], covered);
    const int64_t pieces = std::min(parts, steps);
    if (pieces > 1) cut_axis(program, contraction, axis, ceil_div(steps, pieces) * covered);
    parts /= pieces;
  }
  if (!contraction.block_shape.empty()) contraction.block_shape.resize(contraction.axes.size(), 1);

  for (int64_t axis = rank; axis < std::ssize(contraction.axes); ++axis)
    contraction.as<Contraction>()->parts *= contraction.axes[axis].extent;

  Ints kept = ir::axis_range(rank, std::ssize(contraction.axes));
  kept.insert(kept.end(), results.begin(), results.end());
  Store& store = contraction.stores[0];
  Stage sum{.label = "sum_parts", .origin = contraction.origin};
  Substitution onto_sum(program.pool);
  onto_sum.axes.resize(contraction.axes.size());
  TensorType type{store.value->dtype};
  Indices at;
  for (const int64_t axis : kept) {
    type.shape.push_back(contraction.axes[axis].extent);
    at.push_back(program.pool.axis(axis, type.shape.back()));
    onto_sum.axes[axis] = program.add_axis(sum, {type.shape.back(), axis >= rank});
  }
  const BufferId partial =
      program.add_temporary(program.buffers[store.buffer].name + ".partial", type, sum.origin);
  sum.stores.push_back(
      {store.buffer, onto_sum(store.indices), program.load(partial, onto_sum(at)), store.combine});
  store.buffer = partial;
  store.indices = at;
  return sum;
}

}  // namespace gradplan::codegen::cuda

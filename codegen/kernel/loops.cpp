#include "codegen/kernel/loops.h"

#include <algorithm>

#include "ir/axes.h"

namespace gradplan::codegen {
namespace {

int64_t own_coefficient(const Index& index, int64_t axis) {
  for (const auto& [atom, coefficient] : index.terms) {
    if (atom->kind == Expr::Kind::axis && atom->number == axis) return coefficient;
  }
  return 0;
}

/// Every sum of axes that the stage evaluates.
Indices index_forms(Program& program, const Stage& stage) {
  Indices forms;
  for (const Store& store : stage.stores) forms.push_back(program.address(store.buffer, store.indices));
  for (const Expr* expr : stage.exprs()) {
    if (expr->kind == Expr::Kind::load) forms.push_back(program.address(expr));
    if (expr->kind == Expr::Kind::index || expr->kind == Expr::Kind::in_range)
      forms.push_back(expr->indices[0]);
  }
  ExprList atoms;
  for (const Index& form : forms) atoms.add(form);
  for (const Expr* atom : atoms.exprs()) {
    if (atom->kind == Expr::Kind::quotient || atom->kind == Expr::Kind::remainder)
      forms.push_back(atom->indices[0]);
  }
  return forms;
}

/// Whether `index` counts along `axis` from a multiple of `lanes` in every tile.
bool counts_from_whole_vector(const Kernel& kernel, const Stage& stage, const Index& index, int64_t axis,
                              int64_t lanes) {
  const int64_t grid_axis = stage.axes[axis].grid_axis;
  const bool aligned = grid_axis == kNone || kernel.grid[grid_axis].step % lanes == 0 ||
                       kernel.grid[grid_axis].step == kernel.grid[grid_axis].extent;
  const auto is_own = [&](const Index::Term& term) {
    if (term.atom->kind == Expr::Kind::origin) return term.atom->number == grid_axis;
    return term.atom->kind == Expr::Kind::axis && term.atom->number == axis && term.coefficient == 1;
  };
  return aligned && index.constant == 0 && std::ranges::all_of(index.terms, is_own);
}

std::vector<Loop> joined(std::vector<Loop> loops, const Indices& forms, const ir::Ints& apart) {
  std::erase_if(loops, [](const Loop& loop) { return loop.extent == 1; });
  const auto follows_on = [&](const Loop& outer, const Loop& inner) {
    if (&outer == &inner || outer.reduced != inner.reduced || inner.ragged_grid_axis != kNone ||
        ir::contains(apart, outer.axis) || ir::contains(apart, inner.axis)) {
      return false;
    }
    return std::ranges::all_of(forms, [&](const Index& form) {
      return own_coefficient(form, outer.axis) == own_coefficient(form, inner.axis) * inner.extent;
    });
  };
  for (size_t inner = 0; inner < loops.size();) {
    const auto outer =
        std::ranges::find_if(loops, [&](const Loop& loop) { return follows_on(loop, loops[inner]); });
    if (outer == loops.end()) {
      ++inner;
      continue;
    }
    loops[inner].ragged_grid_axis = outer->ragged_grid_axis;
    loops[inner].last_extent = loops[inner].extent * outer->last_extent;
    loops[inner].extent *= outer->extent;
    loops.erase(outer);
    inner = 0;
  }
  std::ranges::stable_sort(loops, std::greater<>(), [&](const Loop& loop) {
    int64_t total = 0;
    for (const Index& form : forms) total += std::abs(own_coefficient(form, loop.axis));
    return total;
  });
  return loops;
}

}  // namespace

std::vector<Loop> stage_loops(Program& program, const Stage& stage, const ir::Ints& extents,
                              const ir::Ints& apart) {
  std::vector<Loop> loops;
  loops.reserve(extents.size());
  for (int64_t axis = 0; axis < std::ssize(extents); ++axis)
    loops.push_back({axis, extents[axis], stage.axes[axis].reduced});
  return joined(std::move(loops), index_forms(program, stage), apart);
}

std::vector<Loop> step_loops(Program& program, const Kernel& kernel, const Stage& stage,
                             const ir::Ints& apart) {
  std::vector<Loop> loops;
  loops.reserve(stage.axes.size());
  for (int64_t axis = 0; axis < std::ssize(stage.axes); ++axis)
    loops.push_back(step_loop(kernel, stage, axis));
  return joined(std::move(loops), index_forms(program, stage), apart);
}

Loop step_loop(const Kernel& kernel, const Stage& stage, int64_t axis) {
  if (axis == kNone) return {};
  const auto& [extent, reduced, grid_axis] = stage.axes[axis];
  if (grid_axis == kNone) return {axis, extent, reduced};
  const int64_t step = kernel.grid[grid_axis].step;
  return {axis, step, reduced, extent % step != 0 ? grid_axis : kNone, extent % step};
}

ir::Ints step_extents(const Kernel& kernel, const Stage& stage) {
  ir::Ints extents;
  for (const Axis& axis : stage.axes)
    extents.push_back(axis.grid_axis == kNone ? axis.extent : kernel.grid[axis.grid_axis].step);
  return extents;
}

std::optional<int64_t> stride_along(const Index& index, int64_t axis) {
  for (const Index::Term& term : index.terms) {
    if (term.atom->kind != Expr::Kind::axis && depends_on_axis(term.atom, axis)) return std::nullopt;
  }
  return own_coefficient(index, axis);
}

int64_t contiguous_run(const Index& address, const ir::Ints& extents) {
  int64_t run = 1;
  for (int64_t axis = 0; axis < std::ssize(extents); ++axis) {
    if (extents[axis] == 1 || stride_along(address, axis) != run) continue;
    run *= extents[axis];
    axis = -1;
  }
  return run;
}

std::optional<int64_t> lane_stride(const Kernel& kernel, const Stage& stage, const Index& index, int64_t axis,
                                   int64_t lanes) {
  int64_t stride = own_coefficient(index, axis);
  for (const auto& [atom, coefficient] : index.terms) {
    if (atom->kind == Expr::Kind::axis || !depends_on_axis(atom, axis)) continue;
    const bool is_panel = atom->kind != Expr::Kind::bounded && atom->number % lanes == 0 &&
                          counts_from_whole_vector(kernel, stage, atom->indices[0], axis, lanes);
    if (!is_panel) return std::nullopt;
    if (atom->kind == Expr::Kind::remainder) stride += coefficient;
  }
  return stride;
}

}  // namespace gradplan::codegen

#include "codegen/kernel/walk.h"

#include <algorithm>
#include <bit>

namespace gradplan::codegen {
namespace {

int64_t terms_of(const Stage& stage) { return stage.axes[walk_of(stage).term_axis].extent; }
int64_t results_of(const Stage& stage) { return stage.axes[walk_of(stage).line_axis].extent; }

}  // namespace

const Walk& walk_of(const Stage& stage) {
  if (!stage.walk) internal_error("{} is not a walk", stage.label);
  return *stage.walk;
}

bool is_scatter(const Stage& stage) { return stage.walk && stage.walk->kind == Walk::Kind::scatter; }

bool mostly_sifts(const Stage& sort) {
  constexpr int64_t kTermsPerResult = 16;
  return terms_of(sort) >= kTermsPerResult * results_of(sort);
}

int64_t steps_per_line(const Stage& stage) {
  if (is_scatter(stage)) return terms_of(stage) + results_of(stage);
  return terms_of(stage) * static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(results_of(stage))));
}

int64_t line_granule(const Stage& scatter, const passes::TargetTraits& traits) {
  constexpr double kMaxParts = 256;
  const Walk& walk = walk_of(scatter);
  double elements = static_cast<double>(steps_per_line(scatter)) / static_cast<double>(terms_of(scatter));
  for (int64_t axis = 0; axis < std::ssize(scatter.axes); ++axis) {
    if (axis == walk.term_axis || axis == walk.line_axis || depends_on_axis(walk.destination, axis)) continue;
    elements *= static_cast<double>(scatter.axes[axis].extent);
  }
  return ceil_div(results_of(scatter),
                  static_cast<int64_t>(std::clamp(elements / traits.elements_per_test, 1.0, kMaxParts)));
}

bool can_walk_in_place(const Stage& stage, BufferId buffer) {
  const Store& store = stage.stores[0];
  const auto reads = [&](const Expr* root, bool allow_own_point) {
    ExprList list;
    list.add(root);
    return std::ranges::any_of(list.exprs(), [&](const Expr* expr) {
      return expr->kind == Expr::Kind::load && expr->number == buffer &&
             !(allow_own_point && expr->indices == store.indices);
    });
  };
  if (reads(store.value, false)) return false;
  return !is_scatter(stage) ||
         (!reads(walk_of(stage).destination, false) && !reads(walk_of(stage).initial, true));
}

std::optional<Stage> initial_stage(Program& program, const Stage& stage) {
  const Store& store = stage.stores[0];
  if (!is_scatter(stage) || walk_of(stage).initial == program.load(store.buffer, store.indices))
    return std::nullopt;
  Stage map{.axes = stage.axes, .stores = {{store.buffer, store.indices, walk_of(stage).initial}}};
  map.axes[walk_of(stage).term_axis] = {};
  return map;
}

ir::Ints extents_of_results(const Stage& stage, ir::Ints extents) {
  extents[walk_of(stage).term_axis] = 1;
  return extents;
}

ir::Ints extents_across_lines(const Stage& stage, ir::Ints extents) {
  extents[walk_of(stage).line_axis] = 1;
  return extents_of_results(stage, std::move(extents));
}

}  // namespace gradplan::codegen

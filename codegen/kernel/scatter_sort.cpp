#include "codegen/kernel/scatter_sort.h"

#include <algorithm>
#include <bit>

namespace gradplan::codegen {
namespace {

int64_t terms_of(const Stage& stage) { return stage.axes[stage.line()->term_axis].extent; }
int64_t results_of(const Stage& stage) { return stage.axes[stage.line()->line_axis].extent; }

}  // namespace

bool mostly_sifts(const Stage& sort) {
  constexpr int64_t kTermsPerResult = 16;
  return terms_of(sort) >= kTermsPerResult * results_of(sort);
}

bool has_runs(const Stage& stage) {
  return stage.is<Scatter>() && stage.as<Scatter>()->run_length != nullptr;
}

ir::Ints extents_with_mean_run(const Stage& scatter, ir::Ints extents) {
  extents[scatter.line()->term_axis] = ceil_div(terms_of(scatter), results_of(scatter));
  return extents;
}

int64_t steps_per_line(const Stage& stage) {
  if (stage.is<Scatter>()) return terms_of(stage) + results_of(stage);
  return terms_of(stage) * static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(results_of(stage))));
}

int64_t line_granule(const Stage& scatter, const passes::TargetTraits& traits) {
  constexpr double kMaxParts = 256;
  const auto& [line, destination, initial, run_length] = std::get<Scatter>(scatter.kind);
  if (run_length != nullptr) return 1;
  double elements = static_cast<double>(steps_per_line(scatter)) / static_cast<double>(terms_of(scatter));
  for (int64_t axis = 0; axis < std::ssize(scatter.axes); ++axis) {
    if (axis == line.term_axis || axis == line.line_axis || depends_on_axis(destination, axis)) continue;
    elements *= static_cast<double>(scatter.axes[axis].extent);
  }
  return ceil_div(results_of(scatter),
                  static_cast<int64_t>(std::clamp(elements / traits.elements_per_test, 1.0, kMaxParts)));
}

bool can_replace_in_place(const Stage& stage, BufferId buffer) {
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
  return !stage.is<Scatter>() ||
         (!reads(stage.as<Scatter>()->destination, false) && !reads(stage.as<Scatter>()->initial, true));
}

std::optional<Stage> initial_stage(Program& program, const Stage& stage) {
  const Store& store = stage.stores[0];
  if (!stage.is<Scatter>() || stage.as<Scatter>()->initial == program.load(store.buffer, store.indices))
    return std::nullopt;
  Stage map{.axes = stage.axes, .stores = {{store.buffer, store.indices, stage.as<Scatter>()->initial}}};
  map.axes[stage.line()->term_axis] = {};
  return map;
}

ir::Ints extents_of_results(const Stage& stage, ir::Ints extents) {
  extents[stage.line()->term_axis] = 1;
  return extents;
}

ir::Ints extents_across_lines(const Stage& stage, ir::Ints extents) {
  extents[stage.line()->line_axis] = 1;
  return extents_of_results(stage, std::move(extents));
}

}  // namespace gradplan::codegen

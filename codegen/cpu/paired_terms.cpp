#include "codegen/cpu/paired_terms.h"

#include <algorithm>

#include "ir/conditions.h"
#include "ir/ops.h"

namespace gradplan::codegen::cpu {
namespace {

constexpr int64_t kMinTerms = 4;

/// Whether no other axis moves along the same dimension of an operand, as a window's taps do.
bool has_own_dimensions(const std::vector<const Expr*>& operands, int64_t axis) {
  return std::ranges::all_of(operands, [&](const Expr* load) {
    return std::ranges::all_of(load->indices, [&](const Index& index) {
      return !depends_on_axis(index, axis) || index.terms.size() == 1;
    });
  });
}

int64_t choose_axis(const Stage& stage) {
  const std::vector<const Expr*>& operands = stage.stores[0].value->operands;
  const bool is_plain = std::ranges::all_of(operands, [](const Expr* load) {
    return load->guard() == nullptr &&
           std::ranges::all_of(load->indices, [](const Index& index) { return index.terms.size() <= 1; });
  });
  int64_t terms = 1;
  int64_t best = kNone;
  std::tuple<bool, bool, int64_t> best_merit;
  for (int64_t axis = 0; axis < std::ssize(stage.axes); ++axis) {
    const auto& [extent, reduced, grid_axis] = stage.axes[axis];
    if (!reduced) continue;
    terms *= extent;
    const bool is_alone = has_own_dimensions(operands, axis);
    // The last pair of an odd axis has zeros, which a packed window has no place for.
    if (extent % 2 != 0 && !is_plain) continue;
    if (const std::tuple merit(extent % 2 == 0, is_alone, extent); merit > best_merit) {
      best_merit = merit;
      best = axis;
    }
  }
  return terms >= kMinTerms ? best : kNone;
}

}  // namespace

SecondFactors pair_terms(Program& program, Stage& contraction) {
  const std::vector<const Expr*> operands = contraction.stores[0].value->operands;
  if (operands[0]->dtype != DType::bf16 || operands[1]->dtype != DType::bf16) return {};
  const int64_t paired = choose_axis(contraction);
  if (paired == kNone) return {};

  // The reduced axes come last, so the register tile's keep their numbers even if this one goes.
  const std::vector<Axis> old_axes = std::exchange(contraction.axes, {});
  const int64_t extent = old_axes[paired].extent;
  const int64_t half = ceil_div(extent, 2);
  Substitution first(program.pool);
  for (int64_t axis = 0; axis < std::ssize(old_axes); ++axis)
    first.axes.push_back(program.add_axis(contraction, axis == paired ? Axis{half, true} : old_axes[axis]));
  Substitution second(program.pool);
  second.axes = first.axes;
  second.axes[paired] = first.axes[paired] + half;
  contraction.substitute(first);
  std::get<RegisterTile>(contraction.as<Contraction>()->tile).terms = 2;

  SecondFactors factors{second(operands[0]), second(operands[1])};
  for (const Expr*& load : factors) {
    if (extent % 2 != 0)
      load = program.load(load->number, load->indices, program.pool.in_range(second.axes[paired], extent));
  }
  return factors;
}

const Expr* packed_element(ExprPool& pool, const Expr* load, const Expr* second) {
  const auto widened = [&](const Expr* x) {
    return is_narrow(x->dtype) ? pool.apply(ir::kConvert, DType::f32, {x}) : x;
  };
  if (second == nullptr) return widened(load);
  const auto bits = [&](const Expr* x) { return pool.apply(ir::kBits, DType::i32, {widened(x)}); };
  const Expr* low =
      pool.apply(ir::kShiftRight, DType::i32, {bits(load), pool.constant(DType::i32, {.integer = 16})});
  return pool.apply(ir::kOr, DType::i32, {low, bits(second)});
}

}  // namespace gradplan::codegen::cpu

#include "codegen/cuda/image_window.h"

#include <algorithm>

#include "codegen/cuda/machine.h"
#include "codegen/kernel/loops.h"
#include "ir/ops.h"

namespace gradplan::codegen::cuda {
namespace {

// A step's code is written out for each tap.
constexpr int64_t kMaxTaps = 7;
constexpr int64_t kMaxStep = 8;

/// Adds what a guard compares with bounds. Says whether that is all that it does.
bool add_tested(const Expr* guard, Indices& tested) {
  if (guard == nullptr) return true;
  if (guard->kind == Expr::Kind::in_range) tested.push_back(guard->indices[0]);
  return guard->kind == Expr::Kind::in_range ||
         (guard->op == &ir::kAnd && add_tested(guard->operands[0], tested) &&
          add_tested(guard->operands[1], tested));
}

/// The positions by which one tap moves every one of the forms, or 0 if they do not agree.
int64_t common_step(const Indices& forms, int64_t position, int64_t tap) {
  const int64_t unit = stride_along(forms[0], position).value_or(0);
  const int64_t step = unit != 0 ? stride_along(forms[0], tap).value_or(0) / unit : 0;
  const bool agree = std::ranges::all_of(forms, [&](const Index& form) {
    const std::optional<int64_t> own = stride_along(form, position);
    return own && stride_along(form, tap) == *own * step;
  });
  return agree ? step : 0;
}

}  // namespace

std::vector<BlockProduct::Slide> find_slides(Program& program, const Stage& contraction, const Expr* load,
                                             const ir::Ints& own, const ir::Ints& terms) {
  Indices forms{program.address(load)};
  // The last of the terms are what a line of the window holds.
  if (terms.empty() || stride_along(forms[0], terms.back()) != 1 || !add_tested(load->guard(), forms))
    return {};
  // Else the taps of one axis could pass for steps along another.
  forms.insert(forms.end(), load->indices.begin(), load->indices.end());
  std::vector<BlockProduct::Slide> slides;
  for (const int64_t position : own) {
    for (const int64_t tap : std::span(terms).first(terms.size() - 1)) {
      const int64_t step = common_step(forms, position, tap);
      const int64_t taps = contraction.axes[tap].extent;
      const auto has_tap = [&](const BlockProduct::Slide& other) { return other.tap_axis == tap; };
      if (step == 0 || std::abs(step) > kMaxStep || taps > kMaxTaps || std::ranges::any_of(slides, has_tap))
        continue;
      slides.push_back({position, tap, taps, step});
      break;
    }
  }
  return slides;
}

ir::Ints window_shape(const BlockProduct& product, ir::Ints block_shape) {
  for (const BlockProduct::Slide& slide : product.slides) block_shape[slide.position_axis] += overhang(slide);
  return block_shape;
}

int64_t window_lines(const BlockProduct& product, const ir::Ints& block_shape) {
  const ir::Ints shape = window_shape(product, block_shape);
  int64_t lines = 1;
  for (const int64_t axis : product.rows.axes) lines *= shape[axis];
  return lines;
}

int64_t step_bytes(const BlockProduct& product, const ir::Ints& block_shape, DType operands) {
  const int64_t line = product.terms.size * byte_size(operands);
  if (product.slides.empty()) return (product.rows.size + product.columns.size) * line;
  return product.taps() * product.columns.size * line +
         round_up(window_lines(product, block_shape) * (line + kVectorBytes), kBanks * kBankBytes);
}

}  // namespace gradplan::codegen::cuda

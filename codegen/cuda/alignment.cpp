#include "codegen/cuda/alignment.h"

#include <algorithm>

#include "codegen/kernel/loops.h"
#include "ir/ops.h"

namespace gradplan::codegen::cuda {

bool Vector::is_aligned(const Index& index) const {
  const auto is_multiple = [&](const Index::Term& term) {
    // An origin occurs only to make its own axis relative to the tile, so it does not affect alignment.
    if (term.atom->kind == Expr::Kind::origin) return true;
    const int64_t unit = term.atom->kind == Expr::Kind::axis ? units[term.atom->number] : 1;
    return term.coefficient % lanes * (unit % lanes) % lanes == 0;
  };
  return stride_along(index, axis) == 1 && index.constant % lanes == 0 &&
         std::ranges::all_of(index.terms, is_multiple);
}

bool Vector::agrees_on(const Expr* guard) const {
  if (guard == nullptr || !depends_on_axis(guard, axis)) return true;
  if (guard->kind == Expr::Kind::in_range) return guard->number % lanes == 0 && is_aligned(guard->indices[0]);
  return guard->op == &ir::kAnd && agrees_on(guard->operands[0]) && agrees_on(guard->operands[1]);
}

bool Vector::can_load(Program& program, const Expr* load) const {
  return is_aligned(program.address(load)) && agrees_on(load->guard());
}

}  // namespace gradplan::codegen::cuda

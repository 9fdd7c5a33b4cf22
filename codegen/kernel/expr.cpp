#include "codegen/kernel/expr.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "ir/ops.h"

namespace gradplan::codegen {
namespace {

using Kind = Expr::Kind;

/// `index` as whole * divisor + rest, with as much as possible in `whole` and a constant below `divisor` in
/// `rest`.
struct Division {
  Index whole;
  Index rest;
};

Division divide(const Index& index, int64_t divisor) {
  Division parts{floor_div(index.constant, divisor),
                 index.constant - floor_div(index.constant, divisor) * divisor};
  for (const auto& [atom, coefficient] : index.terms) {
    if (coefficient % divisor == 0) {
      parts.whole.terms.push_back({atom, coefficient / divisor});
    } else {
      parts.rest.terms.push_back({atom, coefficient});
    }
  }
  const Range range = parts.rest.range();
  if (const int64_t carry = floor_div(range.low, divisor); carry == floor_div(range.high, divisor)) {
    parts.whole.constant += carry;
    parts.rest.constant -= carry * divisor;
  }
  return parts;
}

/// The largest factor of `divisor` that divides `index` but for low digits that cannot carry, or 1.
int64_t common_unit(const Index& index, int64_t divisor) {
  int64_t best = 1;
  for (const Index::Term& term : index.terms) {
    const int64_t unit = std::gcd(term.coefficient, divisor);
    if (unit > best && divide(index, unit).rest.range().within(unit)) best = unit;
  }
  return best;
}

int64_t count_nonlinear(const Index& index) {
  ExprList list;
  list.add(index);
  return std::ranges::count_if(
      list.exprs(), [](const Expr* e) { return e->kind == Kind::quotient || e->kind == Kind::remainder; });
}

bool is_truth(const Expr* expr, bool value) {
  return expr->kind == Kind::constant && expr->dtype == DType::boolean && (expr->value.integer != 0) == value;
}

std::array<int64_t, 8> scalars_of(const Expr& expr) {
  return {static_cast<int64_t>(expr.kind),
          static_cast<int64_t>(expr.dtype),
          expr.number,
          expr.range.low,
          expr.range.high,
          std::bit_cast<int64_t>(expr.value.real),
          expr.value.integer,
          std::bit_cast<int64_t>(expr.op)};
}

size_t hash_of(const Expr& expr) {
  uint64_t hash = 0;
  const auto mix = [&](int64_t number) { hash = (std::rotl(hash, 23) ^ number) * 0x9E3779B97F4A7C15; };
  std::ranges::for_each(scalars_of(expr), mix);
  for (const Expr* operand : expr.operands) mix(operand->id);
  for (const Index& index : expr.indices) {
    mix(index.constant);
    for (const auto& [atom, coefficient] : index.terms) mix(atom->id ^ (coefficient << 24));
  }
  return hash ^ (hash >> 32);
}

}  // namespace

Index ExprPool::axis(int64_t number, int64_t extent) {
  return Index::of(intern({.kind = Kind::axis, .number = number, .range = {0, extent - 1}}));
}

Index ExprPool::origin(int64_t number, int64_t last) {
  return Index::of(intern({.kind = Kind::origin, .number = number, .range = {0, last}}));
}

Index ExprPool::quotient(const Index& index, int64_t divisor) {
  const auto [whole, rest] = divide(index, divisor);
  const Range range = rest.range();
  if (range.within(divisor)) return whole;
  if (const int64_t unit = common_unit(rest, divisor); unit > 1) {
    return whole + quotient(divide(rest, unit).whole, divisor / unit);
  }
  const Expr* first = rest.terms[0].atom;
  if (rest == Index::of(first) && first->kind == Kind::quotient) {
    return whole + quotient(first->indices[0], first->number * divisor);
  }
  return whole + Index::of(intern({.kind = Kind::quotient,
                                   .number = divisor,
                                   .range = {floor_div(range.low, divisor), floor_div(range.high, divisor)},
                                   .indices = {rest}}));
}

Index ExprPool::remainder(const Index& index, int64_t divisor) {
  Index rest = divide(index, divisor).rest;
  if (rest.range().within(divisor)) return rest;
  if (const int64_t unit = common_unit(rest, divisor); unit > 1) {
    const Division parts = divide(rest, unit);
    return remainder(parts.whole, divisor / unit) * unit + parts.rest;
  }
  return Index::of(
      intern({.kind = Kind::remainder, .number = divisor, .range = {0, divisor - 1}, .indices = {rest}}));
}

Index ExprPool::bounded(const Expr* value, Range range) {
  return Index::of(intern({.kind = Kind::bounded, .range = range, .operands = {value}}));
}

Index ExprPool::dot(const Indices& indices, const ir::Ints& strides) {
  Index sum;
  for (size_t i = 0; i < indices.size(); ++i) sum = sum + indices[i] * strides[i];
  for (size_t i = 0; i < sum.terms.size();) {
    const auto [atom, coefficient] = sum.terms[i++];
    if (atom->kind != Kind::remainder) continue;
    const Index expanded = atom->indices[0] - quotient(atom->indices[0], atom->number) * atom->number;
    Index candidate = sum + (expanded - Index::of(atom)) * coefficient;
    if (count_nonlinear(candidate) >= count_nonlinear(sum)) continue;
    sum = std::move(candidate);
    i = 0;
  }
  return sum;
}

const Expr* ExprPool::constant(DType dtype, ir::Scalar value) {
  return intern({.kind = Kind::constant, .dtype = dtype, .value = value});
}

const Expr* ExprPool::index(const Index& index, DType dtype) {
  if (index.terms.empty()) return constant(dtype, ir::make_scalar(dtype, index.constant));
  return intern({.kind = Kind::index, .dtype = dtype, .indices = {index}});
}

const Expr* ExprPool::in_range(const Index& index, int64_t bound) {
  const Range range = index.range();
  if (range.within(bound)) return truth(true);
  if (range.high < 0 || range.low >= bound) return truth(false);
  return intern({.kind = Kind::in_range, .dtype = DType::boolean, .number = bound, .indices = {index}});
}

const Expr* ExprPool::load(BufferId buffer, DType dtype, Indices indices, const Expr* guard) {
  if (guard != nullptr && is_truth(guard, false)) return zero(dtype);
  Expr expr{.kind = Kind::load, .dtype = dtype, .number = buffer, .indices = std::move(indices)};
  if (guard != nullptr && !is_truth(guard, true)) expr.operands = {guard};
  return intern(std::move(expr));
}

const Expr* ExprPool::apply(const ir::OpDef& op, DType dtype, std::vector<const Expr*> operands) {
  if (&op == &ir::kSelect && operands[0]->kind == Kind::constant)
    return operands[is_truth(operands[0], true) ? 1 : 2];
  if (&op == &ir::kAnd) {
    if (is_truth(operands[0], true) || is_truth(operands[1], false)) return operands[1];
    if (is_truth(operands[1], true) || is_truth(operands[0], false)) return operands[0];
  }
  return intern({.kind = Kind::apply, .dtype = dtype, .op = &op, .operands = std::move(operands)});
}

const Expr* ExprPool::intern(Expr expr) {
  const auto slot_of = [&](size_t hash, const auto& is_match) -> auto& {
    size_t slot = hash & (table_.size() - 1);
    while (table_[slot].second != nullptr && !is_match(table_[slot])) slot = (slot + 1) & (table_.size() - 1);
    return table_[slot];
  };
  if (2 * exprs_.size() >= table_.size()) {
    for (const auto& known :
         std::exchange(table_, decltype(table_)(std::max<size_t>(2 * table_.size(), 256)))) {
      if (known.second != nullptr) slot_of(known.first, [](const auto&) { return false; }) = known;
    }
  }
  const size_t hash = hash_of(expr);
  auto& slot = slot_of(hash, [&](const auto& known) {
    return known.first == hash && scalars_of(*known.second) == scalars_of(expr) &&
           known.second->operands == expr.operands && known.second->indices == expr.indices;
  });
  if (slot.second == nullptr) {
    expr.id = std::ssize(exprs_);
    slot = {hash, &exprs_.emplace_back(std::move(expr))};
  }
  return slot.second;
}

const Expr* Substitution::operator()(const Expr* expr) {
  if (const auto found = done_.find(expr); found != done_.end()) return found->second;
  const Expr* rebuilt = rebuild(expr);
  return done_[expr] = rebuilt;
}

Index Substitution::operator()(const Index& index) {
  if (axes.empty() && !foreign_buffer && index.is_affine()) return index;
  Index sum = index.constant;
  for (const auto& [atom, coefficient] : index.terms) sum = sum + rebuild_atom(atom) * coefficient;
  return sum;
}

Indices Substitution::operator()(const Indices& indices) {
  Indices rebuilt;
  rebuilt.reserve(indices.size());
  for (const Index& index : indices) rebuilt.push_back((*this)(index));
  return rebuilt;
}

const Expr* Substitution::rebuild(const Expr* expr) {
  std::vector<const Expr*> operands;
  operands.reserve(expr->operands.size());
  for (const Expr* operand : expr->operands) operands.push_back((*this)(operand));
  Indices indices = (*this)(expr->indices);
  if (!foreign_buffer && operands == expr->operands && indices == expr->indices)
    return on_load && expr->kind == Kind::load ? on_load(expr) : expr;
  switch (expr->kind) {
    case Kind::index: return pool_.index(indices[0], expr->dtype);
    case Kind::in_range: return pool_.in_range(indices[0], expr->number);
    case Kind::apply: return pool_.apply(*expr->op, expr->dtype, std::move(operands));
    case Kind::load: {
      const Expr* load = pool_.load(foreign_buffer ? foreign_buffer(expr->number) : expr->number, expr->dtype,
                                    std::move(indices), operands.empty() ? nullptr : operands[0]);
      return on_load && load->kind == Kind::load ? on_load(load) : load;
    }
    default: return pool_.constant(expr->dtype, expr->value);
  }
}

Index Substitution::rebuild_atom(const Expr* atom) {
  switch (atom->kind) {
    case Kind::axis:
      if (!axes.empty()) return axes[atom->number];
      return foreign_buffer ? pool_.axis(atom->number, atom->range.high + 1) : Index::of(atom);
    case Kind::quotient: return pool_.quotient((*this)(atom->indices[0]), atom->number);
    case Kind::remainder: return pool_.remainder((*this)(atom->indices[0]), atom->number);
    case Kind::bounded: return pool_.bounded((*this)(atom->operands[0]), atom->range);
    default: return foreign_buffer ? pool_.origin(atom->number, atom->range.high) : Index::of(atom);
  }
}

bool ExprList::is_new(const Expr* expr) {
  const auto slot_of = [&](const Expr* wanted) -> const Expr*& {
    auto slot = static_cast<size_t>(wanted->id);
    for (slot &= seen_.size() - 1; seen_[slot] != nullptr && seen_[slot] != wanted;)
      slot = (slot + 1) & (seen_.size() - 1);
    return seen_[slot];
  };
  if (2 * seen_count_ >= seen_.size()) {
    for (const Expr* known :
         std::exchange(seen_, std::vector<const Expr*>(std::max<size_t>(4 * seen_.size(), 64)))) {
      if (known != nullptr) slot_of(known) = known;
    }
    exprs_.reserve(seen_.size() / 2);
  }
  if (std::exchange(slot_of(expr), expr) != nullptr) return false;
  ++seen_count_;
  return true;
}

void ExprList::add(const Expr* expr) {
  if (!is_new(expr)) return;
  for (const Expr* operand : expr->operands) add(operand);
  for (const Index& index : expr->indices) add(index);
  exprs_.push_back(expr);
}

void ExprList::add(const Index& index) {
  for (const Index::Term& term : index.terms) add(term.atom);
}

bool depends_on_axis(const Expr* expr, int64_t axis) {
  if (expr->kind == Kind::axis) return expr->number == axis;
  if (expr->operands.empty() && expr->indices.empty()) return false;
  ExprList list;
  list.add(expr);
  return std::ranges::any_of(list.exprs(),
                             [&](const Expr* e) { return e->kind == Kind::axis && e->number == axis; });
}

bool depends_on_axis(const Index& index, int64_t axis) {
  return std::ranges::any_of(index.terms,
                             [&](const Index::Term& term) { return depends_on_axis(term.atom, axis); });
}

}  // namespace gradplan::codegen

#include "codegen/kernel/index.h"

#include <algorithm>

#include "codegen/kernel/expr.h"

namespace gradplan::codegen {

Index Index::of(const Expr* atom) {
  if (atom->range.low == atom->range.high) return atom->range.low;
  Index index;
  index.terms.push_back({atom, 1});
  return index;
}

int64_t Index::coefficient(const Expr* atom) const {
  const auto found = std::ranges::find(terms, atom, &Term::atom);
  return found != terms.end() ? found->coefficient : 0;
}

Range Index::range() const {
  Range range{constant, constant};
  for (const auto& [atom, factor] : terms) {
    range.low += factor * (factor > 0 ? atom->range.low : atom->range.high);
    range.high += factor * (factor > 0 ? atom->range.high : atom->range.low);
  }
  return range;
}

bool Index::is_affine() const {
  return std::ranges::all_of(terms, [](const Term& term) {
    return term.atom->kind == Expr::Kind::axis || term.atom->kind == Expr::Kind::origin;
  });
}

Index operator+(const Index& a, const Index& b) {
  Index sum = a;
  sum.constant += b.constant;
  for (const Index::Term& term : b.terms) {
    const auto found = std::ranges::find(sum.terms, term.atom, &Index::Term::atom);
    if (found != sum.terms.end()) {
      found->coefficient += term.coefficient;
    } else {
      sum.terms.push_back(term);
    }
  }
  std::erase_if(sum.terms, [](const Index::Term& term) { return term.coefficient == 0; });
  std::ranges::sort(sum.terms, {}, [](const Index::Term& term) {
    return std::tuple(term.atom->kind, term.atom->number, term.atom->id);
  });
  return sum;
}

Index operator*(Index index, int64_t factor) {
  if (factor == 0) return {};
  index.constant *= factor;
  for (Index::Term& term : index.terms) term.coefficient *= factor;
  return index;
}

}  // namespace gradplan::codegen

#include "codegen/kernel/mix.h"

#include <cmath>
#include <utility>

namespace gradplan::codegen {
namespace {

/// An expression with its sign apart, so that a sum and its negation are one expression.
struct Signed {
  const Expr* expr = nullptr;
  bool is_negative = false;
};

Signed add(ExprPool& pool, Signed x, Signed y) {
  if (x.expr == nullptr || y.expr == nullptr) return x.expr != nullptr ? x : y;
  return {pool.apply(x.is_negative == y.is_negative ? ir::kAdd : ir::kSub, x.expr->dtype, {x.expr, y.expr}),
          x.is_negative};
}

/// Rows that evaluate a polynomial at opposite points differ in the sign of their odd terms, and columns for
/// opposite points stand side by side.
const Expr* combine(ExprPool& pool, const ir::Reals& row, const std::vector<const Expr*>& line) {
  const DType dtype = line[0]->dtype;
  Signed halves[2];
  for (size_t i = 0; i < row.size(); ++i) {
    if (row[i] == 0) continue;
    const double factor = std::abs(row[i]);
    Signed& half = halves[i % 2];
    Signed term{line[i], row[i] < 0};
    if (i + 1 < row.size() && std::abs(row[i + 1]) == factor && i % 2 == 1) {
      ++i;
      term = add(pool, term, {line[i], row[i] < 0});
    }
    if (factor != 1)
      term.expr = pool.apply(ir::kMul, dtype, {term.expr, pool.constant(dtype, {.real = factor})});
    half = add(pool, half, term);
  }
  const Signed sum =
      halves[0].is_negative ? add(pool, halves[1], halves[0]) : add(pool, halves[0], halves[1]);
  if (sum.expr == nullptr) return pool.zero(dtype);
  return sum.is_negative ? pool.apply(ir::kNeg, dtype, {sum.expr}) : sum.expr;
}

}  // namespace

void mix_along(ExprPool& pool, const ir::Matrix& matrix, int64_t axis, Shape& shape,
               std::vector<const Expr*>& block) {
  const int64_t inner = element_count({shape.begin() + axis + 1, shape.end()});
  const int64_t columns = std::exchange(shape[axis], std::ssize(matrix));
  std::vector<const Expr*> mixed(element_count(shape));
  for (int64_t i = 0; i < std::ssize(mixed); ++i) {
    std::vector<const Expr*> line(columns);
    for (int64_t column = 0; column < columns; ++column)
      line[column] = block[(i / inner / shape[axis] * columns + column) * inner + i % inner];
    mixed[i] = combine(pool, matrix[i / inner % shape[axis]], line);
  }
  block = std::move(mixed);
}

}  // namespace gradplan::codegen

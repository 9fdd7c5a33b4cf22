#pragma once

#include <cstdint>
#include <vector>

namespace gradplan::codegen {

struct Expr;

/// The integers from `low` to `high`, both included.
struct Range {
  int64_t low = 0;
  int64_t high = 0;

  bool within(int64_t bound) const { return low >= 0 && high < bound; }
};

/// constant + sum(coefficient * atom). An atom is an axis, a tile's origin, a quotient, a remainder or a
/// number read from a table. The terms are sorted and none is zero, so equal indices compare equal.
struct Index {
  struct Term {
    const Expr* atom;
    int64_t coefficient;
    bool operator==(const Term&) const = default;
  };

  Index(int64_t value = 0) : constant(value) {}
  static Index of(const Expr* atom);

  int64_t coefficient(const Expr* atom) const;
  Range range() const;
  /// Whether every atom is an axis or an origin.
  bool is_affine() const;
  bool operator==(const Index&) const = default;

  int64_t constant = 0;
  std::vector<Term> terms;
};

using Indices = std::vector<Index>;

Index operator+(const Index& a, const Index& b);
Index operator*(Index index, int64_t factor);
inline Index operator-(const Index& a, const Index& b) { return a + b * -1; }

/// The quotient rounded down, for a positive divisor.
inline int64_t floor_div(int64_t value, int64_t divisor) {
  return value / divisor - (value % divisor < 0 ? 1 : 0);
}

}  // namespace gradplan::codegen

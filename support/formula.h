#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace gradplan {

/// An integer as a function of a step's sizes.
class Formula {
 public:
  /// Plan files hold these numbers, so add at the end.
  enum class Kind : uint8_t { number, size, sum, product, quotient };

  Formula(int64_t number = 0) : code_{code_of(Kind::number), number} {}
  static Formula size(int64_t index) { return from_code({code_of(Kind::size), index}); }
  /// It may be malformed.
  static Formula from_code(std::vector<int64_t> code);

  friend Formula operator+(const Formula& a, const Formula& b);
  friend Formula operator*(const Formula& a, const Formula& b);
  /// Rounds down. The divisor is positive.
  friend Formula operator/(const Formula& a, int64_t divisor);
  bool operator==(const Formula&) const = default;

  /// In prefix order: a Kind, and then a number, a size's index or two operands.
  const std::vector<int64_t>& code() const { return code_; }
  bool is_well_formed(size_t sizes) const;

  /// It wraps, and allocates nothing.
  int64_t evaluate(std::span<const int64_t> sizes) const;
  /// As Python writes it, with `s[0]` for the first size.
  std::string text() const;

  /// `leaf` takes a Kind with its number, and `combine` one with its operands.
  template <class T>
  T fold(const auto& leaf, const auto& combine) const {
    const int64_t* next = code_.data();
    return fold_at<T>(next, leaf, combine);
  }

 private:
  template <class T>
  static T fold_at(const int64_t*& next, const auto& leaf, const auto& combine) {
    const auto kind = static_cast<Kind>(*next++);
    if (kind == Kind::number || kind == Kind::size) return leaf(kind, *next++);
    const T left = fold_at<T>(next, leaf, combine);
    return combine(kind, left, fold_at<T>(next, leaf, combine));
  }
  static Formula of(Kind kind, const Formula& a, const Formula& b);
  static int64_t code_of(Kind kind) { return static_cast<int64_t>(kind); }

  std::vector<int64_t> code_;
};

}  // namespace gradplan

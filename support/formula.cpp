#include "support/formula.h"

#include <fmt/format.h>

#include <utility>

namespace gradplan {
namespace {

constexpr size_t kLongestCode = 4096;  // which bounds the depth of fold()

}  // namespace

Formula Formula::from_code(std::vector<int64_t> code) {
  Formula formula;
  formula.code_ = std::move(code);
  return formula;
}

Formula Formula::of(Kind kind, const Formula& a, const Formula& b) {
  std::vector<int64_t> code{code_of(kind)};
  for (const Formula* operand : {&a, &b})
    code.insert(code.end(), operand->code_.begin(), operand->code_.end());
  return from_code(std::move(code));
}

Formula operator+(const Formula& a, const Formula& b) {
  if (a == 0 || b == 0) return a == 0 ? b : a;
  return Formula::of(Formula::Kind::sum, a, b);
}

Formula operator*(const Formula& a, const Formula& b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  return Formula::of(Formula::Kind::product, a, b);
}

Formula operator/(const Formula& a, int64_t divisor) {
  return divisor == 1 ? a : Formula::of(Formula::Kind::quotient, a, divisor);
}

bool Formula::is_well_formed(size_t sizes) const {
  if (code_.size() > kLongestCode) return false;
  size_t next = 0;
  for (int64_t awaited = 1; awaited > 0;) {
    if (next + 1 >= code_.size() || code_[next] < 0 || code_[next] > code_of(Kind::quotient)) return false;
    const auto kind = static_cast<Kind>(code_[next++]);
    if (kind == Kind::size && (code_[next] < 0 || std::cmp_greater_equal(code_[next], sizes))) return false;
    const bool is_leaf = kind == Kind::number || kind == Kind::size;
    next += is_leaf ? 1 : 0;
    awaited += is_leaf ? -1 : 1;
  }
  return next == code_.size();
}

int64_t Formula::evaluate(std::span<const int64_t> sizes) const {
  const auto leaf = [&](Kind kind, int64_t number) { return kind == Kind::size ? sizes[number] : number; };
  return fold<int64_t>(leaf, [](Kind kind, int64_t a, int64_t b) -> int64_t {
    if (kind == Kind::quotient) return b < 1 ? 0 : a / b - (a % b < 0 ? 1 : 0);
    const auto x = static_cast<uint64_t>(a);
    const auto y = static_cast<uint64_t>(b);
    return static_cast<int64_t>(kind == Kind::sum ? x + y : x * y);
  });
}

std::string Formula::text() const {
  const auto leaf = [](Kind kind, int64_t number) {
    return kind == Kind::size ? fmt::format("s[{}]", number) : std::to_string(number);
  };
  return fold<std::string>(leaf, [](Kind kind, const std::string& a, const std::string& b) {
    return fmt::format("({} {} {})", a, kind == Kind::quotient ? "//" : kind == Kind::sum ? "+" : "*", b);
  });
}

}  // namespace gradplan

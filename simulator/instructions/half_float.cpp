#include "simulator/instructions/half_float.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace gradplan::simulator {
namespace {

static_assert(std::numeric_limits<Exact>::digits >= 64);

/// The layout of f16 or bf16.
struct HalfFormat {
  explicit HalfFormat(ScalarType type) : fraction_bits(type.kind == ScalarType::Kind::brain_float ? 7 : 10) {}

  Bits infinity() const { return 0x7fff & ~low_bits(fraction_bits); }
  int lowest_exponent() const { return 2 - (1 << (14 - fraction_bits)); }

  int fraction_bits;
};

}  // namespace

Exact decode_half(ScalarType type, Bits bits) {
  const HalfFormat format(type);
  const Bits magnitude = bits & 0x7fff;
  if (magnitude > format.infinity()) return std::numeric_limits<Exact>::quiet_NaN();
  const int steps = std::max(static_cast<int>(magnitude >> format.fraction_bits) - 1, 0);
  const auto significand = static_cast<Exact>(magnitude - (static_cast<Bits>(steps) << format.fraction_bits));
  const Exact value = magnitude == format.infinity()
                          ? std::numeric_limits<Exact>::infinity()
                          : std::ldexp(significand, format.lowest_exponent() + steps - format.fraction_bits);
  return (bits & 0x8000) != 0 ? -value : value;
}

Bits encode_half(ScalarType type, Rounding rounding, Exact value) {
  const HalfFormat format(type);
  if (std::isnan(value)) return 0x7fff;
  const Bits sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | format.infinity();
  const int exponent = std::max(std::ilogb(value), format.lowest_exponent());
  const auto significand =
      static_cast<Bits>(std::abs(std::rint(std::ldexp(value, format.fraction_bits - exponent))));
  // A significand that rounded up to a power of two carries into the exponent.
  const Bits magnitude =
      (static_cast<Bits>(exponent - format.lowest_exponent()) << format.fraction_bits) + significand;
  const bool may_overflow =
      rounding == Rounding::nearest || rounding == (sign != 0 ? Rounding::down : Rounding::up);
  return sign | std::min(magnitude, format.infinity() - (may_overflow ? 0 : 1));
}

std::optional<ScalarType> take_half_pair(Decoding& decoding) {
  const std::optional<uint32_t> pair = decoding.take_any({"f16x2", "bf16x2"});
  if (!pair) return std::nullopt;
  return ScalarType{*pair == 0 ? ScalarType::Kind::ieee_float : ScalarType::Kind::brain_float, 16};
}

}  // namespace gradplan::simulator

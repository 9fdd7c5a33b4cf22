#include "runtime/io/encoding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "support/error.h"

namespace gradplan::io {
namespace {

using Kind = Encoding::Kind;

struct Boolean {
  uint8_t byte;
};
struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

/// An element as a built-in number.
template <class T>
T decode(T value) {
  return value;
}

uint8_t decode(Boolean value) { return value.byte != 0 ? 1 : 0; }

float decode(BFloat value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

float decode(Half value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t magnitude = (value.bits & 0x7fffU) << 13;
  if ((value.bits & 0x7c00U) == 0x7c00U) return std::bit_cast<float>(sign | magnitude | 0x7f800000U);
  // Scaling moves the exponent from one bias to the other, and normalises subnormals on the way.
  return std::bit_cast<float>(sign | magnitude) * 0x1p112F;
}

BFloat round_to_bfloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return {static_cast<uint16_t>((bits >> 16) | 0x40)};
  return {static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16)};
}

Half round_to_half(float value) {
  const auto sign = static_cast<uint16_t>(std::signbit(value) ? 0x8000 : 0);
  if (std::isnan(value)) return {0x7e00};
  if (std::abs(value) >= 65520) return {static_cast<uint16_t>(sign | 0x7c00)};
  // Counted in its last place, a normal number brings its leading bit, which adds one to the exponent's
  // field.
  const int exponent = std::max(std::ilogb(value), -14);
  const auto units = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), 10 - exponent)));
  return {static_cast<uint16_t>(sign | (((exponent + 14) << 10) + units))};
}

template <class To, class From>
bool encode_integer(From value, To& result) {
  if constexpr (std::is_floating_point_v<From>) {
    const From end = std::ldexp(From{1}, std::numeric_limits<To>::digits);
    const From start = std::is_signed_v<To> ? -end : 0;
    if (std::trunc(value) != value || value < start || value >= end) return false;
  } else if (!std::in_range<To>(value)) {
    return false;
  }
  result = static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): an i8 is a number here.
  return true;
}

/// Whether `rounded` may stand for `value`.
template <class From, class Float>
bool is_faithful(From value, Float rounded) {
  if constexpr (std::is_floating_point_v<From>) {
    return std::isinf(rounded) == std::isinf(value);
  } else {
    // A long double holds every 64-bit integer.
    return sizeof(From) == 1 || static_cast<long double>(rounded) == static_cast<long double>(value);
  }
}

template <class To, class From>
bool encode(From value, To& result) {
  if constexpr (std::is_same_v<To, Boolean>) {
    return encode_integer(value, result.byte) && result.byte <= 1;
  } else if constexpr (std::is_same_v<To, BFloat>) {
    result = round_to_bfloat(static_cast<float>(value));
    return is_faithful(value, decode(result));
  } else if constexpr (std::is_same_v<To, Half>) {
    result = round_to_half(static_cast<float>(value));
    return is_faithful(value, decode(result));
  } else if constexpr (std::is_floating_point_v<To>) {
    result = static_cast<To>(value);
    return is_faithful(value, result);
  } else {
    return encode_integer(value, result);
  }
}

template <class T>
auto load(const std::byte* element, bool big_endian) {
  std::array<std::byte, sizeof(T)> bytes{};
  std::memcpy(bytes.data(), element, sizeof(T));
  if (big_endian) std::ranges::reverse(bytes);
  return decode(std::bit_cast<T>(bytes));
}

/// Calls `visit` with a value of the type that the encoding stores.
template <class Visit>
auto with_stored_type(const Encoding& encoding, Visit visit) {
  if (encoding.kind == Kind::boolean) return visit(Boolean{});
  if (encoding.kind == Kind::bfloat) return visit(BFloat{});
  const bool is_signed = encoding.kind == Kind::signed_integer;
  const bool is_ieee = encoding.kind == Kind::ieee_float;
  if (encoding.bytes == 1) return is_signed ? visit(int8_t{}) : visit(uint8_t{});
  if (encoding.bytes == 2 && is_ieee) return visit(Half{});
  if (encoding.bytes == 2) return is_signed ? visit(int16_t{}) : visit(uint16_t{});
  if (is_ieee) return encoding.bytes == 4 ? visit(float{}) : visit(double{});
  if (encoding.bytes == 4) return is_signed ? visit(int32_t{}) : visit(uint32_t{});
  return is_signed ? visit(int64_t{}) : visit(uint64_t{});
}

template <class To>
std::optional<int64_t> convert_to(const std::byte* from, const Encoding& encoding, int64_t count,
                                  std::byte* to) {
  const bool big_endian = encoding.big_endian;
  return with_stored_type(encoding, [&]<class From>(From) -> std::optional<int64_t> {
    for (int64_t i = 0; i < count; ++i) {
      To result{};
      if (!encode(load<From>(from + i * sizeof(From), big_endian), result)) return i;
      std::memcpy(to + i * sizeof(To), &result, sizeof(To));
    }
    return std::nullopt;
  });
}

bool is_floating(const Encoding& encoding) {
  return encoding.kind == Kind::ieee_float || encoding.kind == Kind::bfloat;
}

}  // namespace

Encoding encoding_of(DType dtype) {
  Kind kind = is_float(dtype) ? Kind::ieee_float : Kind::signed_integer;
  if (dtype == DType::bf16) kind = Kind::bfloat;
  if (dtype == DType::u8) kind = Kind::unsigned_integer;
  if (dtype == DType::boolean) kind = Kind::boolean;
  return {kind, byte_size(dtype)};
}

std::string encoding_name(const Encoding& encoding) {
  if (encoding.kind == Kind::boolean) return "bool";
  constexpr std::array kPrefixes{"", "u", "i", "f", "bf"};  // In the order of Kind.
  return fmt::format("{}{}", kPrefixes.at(static_cast<size_t>(encoding.kind)), encoding.bytes * 8);
}

bool always_converts(const Encoding& from, DType to) {
  const Encoding target = encoding_of(to);
  if (from.kind == Kind::boolean || (from.kind == target.kind && from.bytes == target.bytes)) return true;
  return from.bytes < target.bytes && (is_float(to) || !is_floating(from));
}

std::optional<int64_t> convert(const std::byte* from, const Encoding& encoding, int64_t count, std::byte* to,
                               DType dtype) {
  if (is_native(encoding, dtype)) {
    std::copy_n(from, count * encoding.bytes, to);
    return std::nullopt;
  }
  switch (dtype) {
    case DType::f32: return convert_to<float>(from, encoding, count, to);
    case DType::f64: return convert_to<double>(from, encoding, count, to);
    case DType::bf16: return convert_to<BFloat>(from, encoding, count, to);
    case DType::f16: return convert_to<Half>(from, encoding, count, to);
    case DType::i64: return convert_to<int64_t>(from, encoding, count, to);
    case DType::i32: return convert_to<int32_t>(from, encoding, count, to);
    case DType::u8: return convert_to<uint8_t>(from, encoding, count, to);
    case DType::boolean: return convert_to<Boolean>(from, encoding, count, to);
  }
  internal_error("unknown dtype");
}

double element_value(const std::byte* element, const Encoding& encoding) {
  const double value = with_stored_type(
      encoding, [&]<class T>(T) { return static_cast<double>(load<T>(element, encoding.big_endian)); });
  return std::isnan(value) ? std::abs(value) : value;
}

std::string element_text(const std::byte* element, const Encoding& encoding) {
  return with_stored_type(
      encoding, [&]<class T>(T) { return fmt::format("{}", load<T>(element, encoding.big_endian)); });
}

}  // namespace gradplan::io

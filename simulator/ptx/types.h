#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace gradplan::simulator {

/// The contents of one thread's register. Bits above the register's width mean nothing: readers drop them.
using Bits = uint64_t;

constexpr Bits low_bits(uint64_t count) { return count >= 64 ? ~Bits{0} : (Bits{1} << count) - 1; }

struct ScalarType {
  enum class Kind : uint8_t { untyped, unsigned_integer, signed_integer, ieee_float, brain_float, predicate };

  Kind kind = Kind::untyped;
  uint8_t bits = 0;

  constexpr uint32_t bytes() const { return bits / 8U; }
  constexpr bool is_signed() const { return kind == Kind::signed_integer; }
  constexpr bool is_float() const { return kind == Kind::ieee_float || kind == Kind::brain_float; }

  constexpr Bits zero_extend(Bits value) const { return value << (64 - bits) >> (64 - bits); }
  constexpr int64_t sign_extend(Bits value) const {
    return static_cast<int64_t>(value << (64 - bits)) >> (64 - bits);
  }
  constexpr Bits extend(Bits value) const {
    return is_signed() ? static_cast<Bits>(sign_extend(value)) : zero_extend(value);
  }
  /// Compares as integers of this type.
  constexpr bool less(Bits a, Bits b) const {
    return is_signed() ? sign_extend(a) < sign_extend(b) : zero_extend(a) < zero_extend(b);
  }

  bool operator==(const ScalarType&) const = default;
};

constexpr ScalarType kPredicate{ScalarType::Kind::predicate, 1};
constexpr ScalarType kB32{ScalarType::Kind::untyped, 32};
constexpr ScalarType kB64{ScalarType::Kind::untyped, 64};
constexpr ScalarType kF32{ScalarType::Kind::ieee_float, 32};
constexpr ScalarType kF64{ScalarType::Kind::ieee_float, 64};

enum class Space : uint8_t { generic, global, constant, shared, local, parameter, registers };

/// These take a suffix without its dot, such as "u32" or "shared".
std::optional<ScalarType> parse_scalar_type(std::string_view name);
std::optional<Space> parse_space(std::string_view name);

const char* to_string(Space space);

}  // namespace gradplan::simulator

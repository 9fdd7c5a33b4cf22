#pragma once

#include <immintrin.h>

#include <bit>
#include <cmath>
#include <type_traits>

#include "simulator/interpreter/kernel.h"

/// Moves floats in and out of registers, applying `.ftz` and `.sat`.
namespace gradplan::simulator {

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class T>
T flush_subnormal(T value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(T{0}, value) : value;
}

/// Clamps to [0, 1]. NaN becomes 0.
template <class T>
T saturate_float(T value) {
  return value > 1 ? T{1} : value > 0 ? value : T{0};
}

/// A GPU gives one NaN for every f32 operation, where the host would keep a sign and a payload.
inline uint32_t f32_result(float value) {
  return std::isnan(value) ? 0x7fffffff : std::bit_cast<uint32_t>(value);
}

/// To the nearest, with ties away from zero.
inline uint32_t round_to_tf32(uint32_t bits) {
  return (bits & 0x7f800000) != 0x7f800000 ? (bits + 0x1000) & ~0x1fffU : bits;
}

/// To the nearest, with ties to even.
inline uint32_t round_to_even_tf32(uint32_t bits) {
  return ((bits & 0x7fffffff) > 0x7f800000 ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffU;
}

/// To the nearest, with ties to even. The result has 16 bits.
inline uint32_t round_to_bf16(uint32_t bits) {
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

[[gnu::target("f16c")]] inline uint32_t round_to_f16(uint32_t bits) {
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff
                                          : _cvtss_sh(std::bit_cast<float>(bits), _MM_FROUND_TO_NEAREST_INT);
}

[[gnu::target("f16c")]] inline float from_f16(uint32_t bits) {
  return _cvtsh_ss(static_cast<uint16_t>(bits));
}

template <class T>
T read_float(Form form, Bits bits) {
  const T value = std::bit_cast<T>(static_cast<BitsOf<T>>(bits));
  return form.flush ? flush_subnormal(value) : value;
}

template <class T>
Bits write_float(Form form, T value) {
  if (form.flush) value = flush_subnormal(value);
  if (form.saturate) value = saturate_float(value);
  if constexpr (sizeof(T) == 4) return f32_result(value);
  return std::bit_cast<BitsOf<T>>(value);
}

}  // namespace gradplan::simulator

#pragma once

#include "simulator/instructions/float_bits.h"
#include "simulator/memory/region.h"

/// The floats that the libraries read and write.
namespace gradplan::simulator {

enum class Element : uint8_t { f32, bf16, f16 };

inline bool holds_element(const Region& region, uint64_t offset, Element element) {
  return element == Element::f32 ? region.is_initialised<float>(offset)
                                 : region.is_initialised<uint16_t>(offset);
}

inline float load_element(const Region& region, uint64_t offset, Element element) {
  if (element == Element::f32) return region.load<float>(offset);
  const uint32_t bits = region.load<uint16_t>(offset);
  return element == Element::f16 ? from_f16(bits) : std::bit_cast<float>(bits << 16);
}

inline void store_element(Region& region, uint64_t offset, Element element, float value) {
  const uint32_t bits = f32_result(value);
  if (element == Element::f32) {
    region.store(offset, bits);
  } else {
    region.store(offset,
                 static_cast<uint16_t>(element == Element::f16 ? round_to_f16(bits) : round_to_bf16(bits)));
  }
}

}  // namespace gradplan::simulator

#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace gradplan::simulator {

constexpr int kWarpSize = 32;

using LaneMask = uint32_t;
constexpr LaneMask kAllLanes = ~LaneMask{0};

template <class T>
using PerLane = std::array<T, kWarpSize>;

constexpr LaneMask lane_bit(int lane) { return LaneMask{1} << lane; }
constexpr bool has_lane(LaneMask lanes, int lane) { return (lanes >> lane & 1) != 0; }

template <class Function>
void for_each_lane(LaneMask lanes, Function function) {
  for (; lanes != 0; lanes &= lanes - 1) function(std::countr_zero(lanes));
}

/// Asks about every lane, in a loop that the compiler can vectorise.
template <class Predicate>
LaneMask lanes_where(Predicate predicate) {
  static constexpr PerLane<LaneMask> kBits = [] {
    PerLane<LaneMask> bits{};
    for (int lane = 0; lane < kWarpSize; ++lane) bits[lane] = lane_bit(lane);
    return bits;
  }();
  LaneMask lanes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) lanes |= kBits[lane] & -static_cast<LaneMask>(predicate(lane));
  return lanes;
}

}  // namespace gradplan::simulator

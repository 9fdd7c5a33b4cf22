#pragma once

#include <array>
#include <bit>
#include <vector>

#include "tests/simulator/interpreter/kernel.h"

namespace gradplan::simulator {

constexpr LaneMask kAllLanes = ~LaneMask{0};

constexpr LaneMask lane_bit(int lane) { return LaneMask{1} << lane; }

template <class Function>
void for_each_lane(LaneMask lanes, Function function) {
  for (; lanes != 0; lanes &= lanes - 1) function(std::countr_zero(lanes));
}

/// Where an undefined value came from. It takes the place of the value's bits, which mean nothing.
struct Cause {
  enum Kind : uint8_t { unset_register, shared_memory, local_memory, absent_lane };

  uint32_t detail : 32;  ///< The register, the address or the lane.
  uint32_t line : 30;
  uint32_t kind : 2;

  static Cause at(const Instruction& instruction, Kind kind, uint64_t detail) {
    return {static_cast<uint32_t>(detail), static_cast<uint32_t>(instruction.line), kind};
  }
};

/// A warp's registers. Compilers freely compute with values that were never set and then discard them, so an
/// undefined value is no fault: it spreads to the results until something depends on it.
class RegisterFile {
 public:
  using Lanes = std::array<Bits, kWarpSize>;

  explicit RegisterFile(size_t count);

  Lanes& operator[](RegisterIndex index) { return values_[index]; }
  const Lanes& operator[](RegisterIndex index) const { return values_[index]; }

  LaneMask defined(RegisterIndex index) const { return states_[index].defined; }
  bool is_defined(RegisterIndex index, int lane) const { return (defined(index) & lane_bit(lane)) != 0; }

  void mark_defined(RegisterIndex index, LaneMask lanes) {
    states_[index].defined |= lanes;
    states_[index].written |= lanes;
  }
  void mark_undefined(RegisterIndex index, int lane, Cause cause);
  void mark_all_unset();

  /// Why a source of `reader` is undefined in this lane.
  Cause cause(RegisterIndex index, int lane, const Instruction& reader) const;

  /// For an instruction that computes: gives undefined results to those of `lanes` whose result depends on an
  /// undefined source, and returns the others.
  LaneMask spread_undefined(const Instruction& instruction, LaneMask lanes);

 private:
  struct State {
    LaneMask defined = 0;
    LaneMask written = 0;
  };

  RegisterIndex undefined_source(const Instruction& instruction, int lane) const;

  std::vector<Lanes> values_;
  std::vector<State> states_;
};

}  // namespace gradplan::simulator

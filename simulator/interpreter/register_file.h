#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "simulator/interpreter/kernel.h"

namespace gradplan::simulator {

/// Where an undefined value came from.
struct Cause {
  enum Kind : uint8_t { unset_register, shared_memory, local_memory, absent_lane };

  Kind kind = unset_register;
  int line = 0;
  uint32_t detail = 0;  ///< The register, the address or the lane.
};

/// For each 16 bits of a register, the lanes in which they are defined. A register can hold several elements,
/// of which only some are padding.
using Pieces = std::array<LaneMask, 4>;
constexpr int kPieceBits = 16;

constexpr Pieces whole(LaneMask lanes) { return {lanes, lanes, lanes, lanes}; }

/// A warp's registers. Compilers freely compute with values that were never set and then discard them, so an
/// undefined value is no fault: it spreads to the results until something depends on it.
///
/// The low and the high 32 bits lie apart, so that most instructions touch only the low ones.
class RegisterFile {
 public:
  using Words = PerLane<uint32_t>;

  explicit RegisterFile(size_t count) : low_(count), high_(count), defined_(count), flaws_(count) {}

  const Words& low(RegisterIndex index) const { return low_[index].words; }
  const Words& high(RegisterIndex index) const { return high_[index].words; }
  Bits get(RegisterIndex index, int lane) const { return Bits{high(index)[lane]} << 32 | low(index)[lane]; }
  /// The lanes in which a predicate holds.
  LaneMask true_lanes(RegisterIndex index) const {
    return lanes_where([&words = low(index)](int lane) { return words[lane] & 1; });
  }

  // Writing leaves it to the caller to mark the register.

  void set_low(RegisterIndex index, LaneMask lanes, const Words& words) {
    blend(low_[index].words, lanes, words);
  }
  void set_high(RegisterIndex index, LaneMask lanes, const Words& words) {
    blend(high_[index].words, lanes, words);
  }
  void set(RegisterIndex index, int lane, Bits value) {
    low_[index].words[lane] = static_cast<uint32_t>(value);
    high_[index].words[lane] = static_cast<uint32_t>(value >> 32);
  }
  void fill(RegisterIndex index, Bits value) {
    low_[index].words.fill(static_cast<uint32_t>(value));
    high_[index].words.fill(static_cast<uint32_t>(value >> 32));
  }

  /// The lanes in which all of the register is defined.
  LaneMask defined(RegisterIndex index) const { return defined_[index]; }
  Pieces pieces(RegisterIndex index) const;
  /// Why the register is undefined in this lane. Lanes that became so for different reasons share the latest.
  Cause cause(RegisterIndex index, int lane) const;

  void mark_defined(RegisterIndex index, LaneMask lanes) { defined_[index] |= lanes; }
  /// Gives `lanes` of a register that is `bits` wide these pieces.
  void mark(RegisterIndex index, LaneMask lanes, Pieces pieces, int bits, const Cause& cause);
  void mark_all_unset();

 private:
  struct alignas(64) Row {
    Words words;
  };

  /// Means something only in the lanes that are not defined.
  struct Flaw {
    LaneMask written = 0;
    Pieces pieces{};
    Cause cause;
  };

  static void blend(Words& to, LaneMask lanes, const Words& from) {
    using Eight = uint32_t __attribute__((vector_size(32)));
    const auto each_vector = [&](auto combine) {
#pragma GCC unroll 4
      for (int first = 0; first < kWarpSize; first += 8) {
        Eight value;
        std::memcpy(&value, &from[first], sizeof(value));
        combine(value, first);
        std::memcpy(&to[first], &value, sizeof(value));
      }
    };
    if (lanes == kAllLanes) {
      each_vector([](Eight&, int) {});
      return;
    }
    each_vector([&](Eight& value, int first) {
      Eight old;
      std::memcpy(&old, &to[first], sizeof(old));
      value = (Eight{1, 2, 4, 8, 16, 32, 64, 128} & lanes >> first) != 0 ? value : old;
    });
  }

  std::vector<Row> low_;
  std::vector<Row> high_;
  std::vector<LaneMask> defined_;
  std::vector<Flaw> flaws_;
  bool has_flaws_ = false;
};

}  // namespace gradplan::simulator

#pragma once

#include "simulator/instructions/decoder.h"
#include "simulator/interpreter/warp.h"

namespace gradplan::simulator {

/// `[base+offset]`
struct Address {
  RegisterIndex base = 0;
  Bits offset = 0;
  ScalarType type = kB64;
  Space space = Space::generic;

  /// The one that add_address() decoded.
  static Address of(const Instruction& instruction) {
    return {instruction.sources[0], instruction.immediate, instruction.form.source_type,
            instruction.form.space};
  }
};

/// Takes an operand in brackets. A variable's name may narrow a generic `space`.
Address take_address(Decoding& decoding, Space space);
/// Takes the address as the first source, in the form's space.
void add_address(Decoding& decoding);

/// Takes the hints for the caches, which change no result. Returns whether the last operand is a policy.
bool take_cache_hints(Decoding& decoding);

/// Checks one instruction's accesses: bounds, state space, permission, alignment and races. Lanes nearly
/// always share a window, so it works on all those of one window at a time:
///
///     for (MemoryAccess access(...); access.next_window();) use(access.region(), access.offset(lane));
class MemoryAccess {
 public:
  /// `alignment` is `bytes` unless given.
  MemoryAccess(const Instruction& instruction, Warp& warp, const Address& address, LaneMask lanes,
               AccessKind kind, uint32_t bytes, uint32_t alignment = 0);

  /// Returns false if no lane is left. Throws a Fault if an access may not happen.
  bool next_window() {
    if (remaining_ == 0) return false;
    enter_window();
    return true;
  }

  const WarpAccess& warp_access() const { return access_; }
  LaneMask lanes() const { return access_.lanes; }
  Region& region() const { return *window_->place.region; }
  uint64_t offset(int lane) const { return access_.offsets[lane]; }
  Space space() const { return window_->space; }
  /// From an offset to its generic address, except in local memory.
  uint64_t shift() const { return window_->base - window_->place.offset; }

  /// Shared and local memory pass undefined values on, as registers do, since compilers speculate loads from
  /// variables that they can see. Global memory neither takes nor gives one without a fault.
  bool holds_undefined_values() const { return space() == Space::shared || space() == Space::local; }

  /// Reads for every lane, also for those that take no part. Returns whether all of it was initialised.
  template <class Row>
  bool read(PerLane<Row>& rows) const {
    const Region& from = region();
    uint64_t missing = 0;
#pragma GCC unroll 4
    for (int lane = 0; lane < kWarpSize; ++lane) {
      rows[lane] = from.load<Row>(offset(lane));
      missing |= from.missing<Row>(offset(lane));
    }
    return missing == 0;
  }

  /// After a read of memory that was not all initialised: for each lane, a bit for each of its bytes that
  /// was. Throws a Fault unless the others may be passed on, and otherwise says in `cause` where they came
  /// from.
  PerLane<uint16_t> initialised_bytes(Cause& cause) const;

  [[noreturn]] void fail(FaultKind kind, int lane, const std::string& remark) const;

 private:
  void enter_window();
  void check_permission(int lane) const;
  bool locate(LaneMask lanes);
  LaneMask lanes_in_window() const;
  void check_landed(LaneMask lanes) const;
  void check_races() const;

  const Instruction& instruction_;
  Warp& warp_;
  Space named_space_;
  uint32_t alignment_;
  LaneMask remaining_;
  const Window* window_ = nullptr;
  PerLane<uint64_t> addresses_;
  WarpAccess access_;
};

/// Throws the Fault for a race of the access at the generic `address`.
[[noreturn]] void fail_race(const Instruction& instruction, Warp& warp, const WarpAccess& access,
                            uint64_t address, const Conflict& conflict);

}  // namespace gradplan::simulator

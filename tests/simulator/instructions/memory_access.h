#pragma once

#include "tests/simulator/interpreter/warp.h"

namespace gradplan::simulator {

/// Checks one instruction's accesses, lane by lane: bounds, state space, permission, alignment and races.
/// The address is the first source, of the form's source type, plus the instruction's immediate.
class MemoryAccess {
 public:
  MemoryAccess(const Instruction& instruction, Warp& warp, LaneMask lanes, AccessKind kind, uint32_t bytes)
      : instruction_(instruction),
        warp_(warp),
        bases_(warp.registers()[instruction.sources[0]]),
        kind_(kind),
        bytes_(bytes) {
    warp.require_defined(instruction, instruction.sources[0], lanes, "an address");
  }

  /// Where this lane's access lands. Throws a Fault if it may not happen.
  Place locate(int lane) {
    const Form& form = instruction_.form;
    address_ = form.source_type.zero_extend(bases_[lane] + instruction_.immediate) + generic_base(form.space);
    if (window_ == nullptr || !window_->contains(address_, bytes_)) enter_window(lane);
    if ((address_ & (bytes_ - 1)) != 0) fail(FaultKind::misaligned, lane, "");
    const Place place{window_->place.region, window_->place.offset + (address_ - window_->base) +
                                                 window_->thread_stride * warp_.thread(lane)};
    if (window_->may_race) check_race(lane, place);
    return place;
  }

  /// The state space, and the address in it, of the lane that was last located.
  Space space() const { return window_->space; }
  uint64_t address() const { return address_ - generic_base(space()); }

  [[noreturn]] void fail(FaultKind kind, int lane, const std::string& remark) const;

 private:
  void enter_window(int lane);
  void check_race(int lane, Place place);

  const Instruction& instruction_;
  Warp& warp_;
  const RegisterFile::Lanes& bases_;
  AccessKind kind_;
  uint32_t bytes_;
  const Window* window_ = nullptr;
  uint64_t address_ = 0;
};

}  // namespace gradplan::simulator

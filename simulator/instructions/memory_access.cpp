#include "simulator/instructions/memory_access.h"

namespace gradplan::simulator {
namespace {

std::string describe(Warp& warp, const WarpAccess& access, uint64_t address) {
  const char* verb = access.kind == AccessKind::write    ? "writes"
                     : access.kind == AccessKind::atomic ? "updates"
                                                         : "reads";
  return fmt::format("{} {} bytes at {}", verb, access.bytes, warp.block().addresses.describe(address));
}

}  // namespace

Address take_address(Decoding& d, Space space) {
  const ptx::Operand& operand = d.take_operand();
  if (operand.kind != ptx::Operand::Kind::address) d.reject("expected an address in brackets");
  if (operand.name.empty()) return {d.builder().literal(0), operand.value, kB64, space};

  const Symbol base = d.builder().resolve(operand.name, d.instruction.line);
  if (base.kind == Symbol::Kind::label) d.reject(fmt::format("'{}' cannot stand here", operand.name));
  if (base.kind == Symbol::Kind::reg)
    return {static_cast<RegisterIndex>(base.value), operand.value, base.type, space};
  const bool is_call_parameter = space == Space::parameter && base.space == Space::local;
  if (space != Space::generic && space != base.space && !is_call_parameter) {
    d.reject(fmt::format("'{}' is in {} memory", operand.name, to_string(base.space)));
  }
  return {d.builder().literal(base.value), operand.value, kB64, base.space};
}

void add_address(Decoding& d) {
  const Address address = take_address(d, d.form().space);
  d.add_source(address.base);
  d.instruction.immediate = address.offset;
  d.form().source_type = address.type;
  d.form().space = address.space;
}

bool take_cache_hints(Decoding& d) {
  d.take_any({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.take_any(
      {"L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::evict_unchanged", "L1::no_allocate"});
  d.take_any({"L2::64B", "L2::128B", "L2::256B"});
  return d.take("L2::cache_hint");
}

MemoryAccess::MemoryAccess(const Instruction& instruction, Warp& warp, const Address& address, LaneMask lanes,
                           AccessKind kind, uint32_t bytes, uint32_t alignment)
    : instruction_(instruction),
      warp_(warp),
      named_space_(address.space),
      alignment_(alignment != 0 ? alignment : bytes),
      remaining_(lanes) {
  access_.bytes = bytes;
  access_.kind = kind;
  warp.require_defined(instruction, address.base, lanes, "an address");
  const RegisterFile::Words& low = warp.registers().low(address.base);
  const RegisterFile::Words& high = warp.registers().high(address.base);
  const Bits offset = address.offset;
  const uint64_t base = generic_base(address.space);
  if (address.type.bits == 64) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      addresses_[lane] = (Bits{high[lane]} << 32 | low[lane]) + offset + base;
  } else {
    for (int lane = 0; lane < kWarpSize; ++lane)
      addresses_[lane] = (low[lane] + static_cast<uint32_t>(offset)) + base;
  }
}

void MemoryAccess::enter_window() {
  Block& block = warp_.block();
  const int first = std::countr_zero(remaining_);
  window_ = &block.addresses.nearest(addresses_[first]);
  check_permission(first);
  if (!locate(remaining_)) locate(lanes_in_window());
  remaining_ &= ~lanes();

  if (space() == Space::shared && writes(access_.kind) && block.has_async_copies) check_landed(lanes());
  if (window_->may_race) check_races();
  if (block.observer != nullptr)
    block.observer->accessed(&instruction_ - block.kernel.instructions.data(), space(), access_, shift());
}

void MemoryAccess::check_permission(int lane) const {
  if (!window_->contains(addresses_[lane], access_.bytes)) fail(FaultKind::out_of_bounds, lane, "");
  if (named_space_ != Space::generic && named_space_ != space()) {
    fail(FaultKind::forbidden_access, lane,
         fmt::format(", but the instruction is for {} memory", to_string(named_space_)));
  }
  if (writes(access_.kind) && !window_->writable)
    fail(FaultKind::forbidden_access, lane, ", which is read-only");
  if (access_.kind != AccessKind::write && !window_->readable)
    fail(FaultKind::forbidden_access, lane, ", which is write-only");
}

/// Makes these the current lanes. Returns whether all are aligned and in the window.
bool MemoryAccess::locate(LaneMask lanes) {
  const uint64_t base = window_->base;
  const uint64_t last = base + window_->bytes - access_.bytes;
  const uint64_t to_offset = -shift();
  uint64_t signs = 0;
  uint64_t bits = 0;
  const auto place = [&](int lane) {
    const uint64_t address = addresses_[lane];
    signs |= (address - base) | (last - address);
    bits |= address;
    access_.offsets[lane] = address + to_offset;
  };
  if (lanes == kAllLanes) {
    for (int lane = 0; lane < kWarpSize; ++lane) place(lane);
  } else {
    access_.offsets.fill(addresses_[std::countr_zero(lanes)] + to_offset);
    for_each_lane(lanes, place);
  }
  if (const uint64_t stride = window_->thread_stride; stride != 0) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      access_.offsets[lane] += stride * warp_.thread(has_lane(lanes, lane) ? lane : std::countr_zero(lanes));
  }
  access_.lanes = lanes;
  return signs >> 63 == 0 && (bits & (alignment_ - 1)) == 0;
}

LaneMask MemoryAccess::lanes_in_window() const {
  LaneMask inside = 0;
  for_each_lane(remaining_, [&](int lane) {
    if (!window_->contains(addresses_[lane], access_.bytes)) return;
    if (addresses_[lane] % alignment_ != 0) fail(FaultKind::misaligned, lane, "");
    inside |= lane_bit(lane);
  });
  return inside;
}

void MemoryAccess::check_landed(LaneMask lanes) const {
  for_each_lane(lanes, [&](int lane) {
    if (region().is_in_flight(offset(lane), access_.bytes))
      fail(FaultKind::race, lane, ", which a cp.async fills that nothing has waited for");
  });
}

void MemoryAccess::check_races() const {
  const Accessor accessor = warp_.accessor(space());
  const std::optional<Conflict> conflict =
      space() == Space::shared ? warp_.block().addresses.shared_history().record(access_, accessor)
                               : region().history().record(access_, accessor);
  if (!conflict) return;
  check_landed(lane_bit(conflict->lane));
  fail_race(instruction_, warp_, access_, addresses_[conflict->lane], *conflict);
}

PerLane<uint16_t> MemoryAccess::initialised_bytes(Cause& cause) const {
  PerLane<uint16_t> initialised{};
  bool has_cause = false;
  for_each_lane(lanes(), [&](int lane) {
    initialised[lane] = region().initialised_bits(offset(lane), access_.bytes);
    if (initialised[lane] == low_bits(access_.bytes)) return;
    if (!holds_undefined_values()) fail(FaultKind::uninitialised, lane, ", which nothing has written");
    check_landed(lane_bit(lane));
    if (std::exchange(has_cause, true)) return;
    cause = {
        space() == Space::shared ? Cause::shared_memory : Cause::local_memory, instruction_.line,
        static_cast<uint32_t>(addresses_[lane] - generic_base(space()) + std::countr_one(initialised[lane]))};
  });
  return initialised;
}

void MemoryAccess::fail(FaultKind kind, int lane, const std::string& remark) const {
  warp_.fail(kind, instruction_, lane, describe(warp_, access_, addresses_[lane]) + remark);
}

void fail_race(const Instruction& instruction, Warp& warp, const WarpAccess& access, uint64_t address,
               const Conflict& conflict) {
  const char* reason = access.kind == AccessKind::cached_read
                           ? "during the launch, unseen by a non-coherent load"
                       : conflict.epoch < warp.block().starts.back() ? "with no fences and atomic between"
                                                                     : "with no barrier between";
  warp.fail(FaultKind::race, instruction, conflict.lane,
            fmt::format("{}, which {} {} {}", describe(warp, access, address),
                        warp.block().describe_thread(conflict.epoch, conflict.thread),
                        conflict.wrote ? "wrote" : "read", reason));
}

}  // namespace gradplan::simulator

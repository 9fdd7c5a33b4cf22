#include "simulator/interpreter/warp.h"

#include <algorithm>
#include <cfenv>
#include <limits>

#include "simulator/interpreter/undefined_values.h"

namespace gradplan::simulator {
namespace {

/// Makes the host's arithmetic round as an instruction asks.
class HostRounding {
 public:
  explicit HostRounding(Rounding rounding) {
    std::fesetround(rounding == Rounding::zero   ? FE_TOWARDZERO
                    : rounding == Rounding::down ? FE_DOWNWARD
                                                 : FE_UPWARD);
  }
  HostRounding(const HostRounding&) = delete;
  HostRounding& operator=(const HostRounding&) = delete;
  ~HostRounding() { std::fesetround(FE_TONEAREST); }
};

}  // namespace

Warp::Warp(Block& block, uint32_t first_thread)
    : block_(block),
      first_thread_(first_thread),
      present_(static_cast<LaneMask>(low_bits(ptx::volume(block.launch.block) - first_thread))),
      registers_(block.kernel.register_names.size()) {
  for (const Literal& literal : block.kernel.literals) registers_.fill(literal.index, literal.value);
  for (const SpecialRegister& special : block.kernel.special_registers) {
    if (special.kind == Special::block) continue;
    for_each_lane(present_,
                  [&](int lane) { registers_.set(special.index, lane, special_value(special, lane)); });
  }
}

Bits Warp::special_value(const SpecialRegister& special, int lane) const {
  const Launch& launch = block_.launch;
  switch (special.kind) {
    case Special::thread: return coordinates(thread(lane), launch.block)[special.option];
    case Special::block_size: return launch.block[special.option];
    case Special::block: return coordinates(block_.indices.back(), launch.grid)[special.option];
    case Special::grid_size: return launch.grid[special.option];
    case Special::lane: return lane;
    case Special::warp: return first_thread_ / kWarpSize;
    case Special::dynamic_shared_size: return launch.dynamic_shared_bytes;
    case Special::lane_mask:
      return ((special.option & 1) != 0 ? low_bits(lane) : 0) |
             ((special.option & 2) != 0 ? lane_bit(lane) : 0) |
             ((special.option & 4) != 0 ? ~low_bits(lane + 1) : 0);
  }
  return 0;
}

void Warp::start_block(uint64_t instruction_limit) {
  registers_.mark_all_unset();
  registers_.mark_defined(0, kAllLanes);
  for (const Literal& literal : block_.kernel.literals) registers_.mark_defined(literal.index, kAllLanes);
  for (const SpecialRegister& special : block_.kernel.special_registers) {
    if (special.kind == Special::block) registers_.fill(special.index, special_value(special, 0));
    registers_.mark_defined(special.index, present_);
  }
  live_ = present_;
  instructions_left_ = instruction_limit;
  async_copies_.in_flight.clear();
  at_barrier_.clear();
  paths_.assign({{0, present_}});
}

void Warp::leave_barrier() {
  for (const Path& path : at_barrier_) add_path({path.pc + 1, path.lanes});
  at_barrier_.clear();
}

void Warp::add_path(Path path) {
  if (path.lanes == 0) return;
  const auto position = std::ranges::lower_bound(paths_, path.pc, {}, &Path::pc);
  if (position != paths_.end() && position->pc == path.pc) {
    *position = {path.pc, position->lanes | path.lanes};
  } else {
    paths_.insert(position, path);
  }
}

void Warp::run() {
  while (!paths_.empty() && instructions_left_ != 0) {
    auto next = std::ranges::find_if(paths_, [&](const Path& path) { return (path.awaited & live_) == 0; });
    if (next == paths_.end()) {
      const Path& stuck = paths_.front();
      fail(FaultKind::divergence, block_.kernel.instructions[stuck.pc], std::countr_zero(stuck.lanes),
           fmt::format("waits for {}, which is in its member mask but never arrives",
                       describe(std::countr_zero(stuck.awaited & live_))));
    }
    const Path path = *next;
    next = paths_.erase(next);
    run_path(path, next == paths_.end() ? std::numeric_limits<uint32_t>::max() : next->pc);
  }
}

void Warp::run_path(Path path, uint32_t meeting_pc) {
  const Kernel& kernel = block_.kernel;
  const Instruction* const instructions = kernel.instructions.data();
  uint32_t pc = path.pc;
  while (pc != meeting_pc) {
    const Instruction& instruction = instructions[pc++];
    const LaneMask lanes =
        instruction.guard == kNoRegister ? path.lanes : apply_guard(instruction, path.lanes);
    if (lanes == 0) continue;

    if (instruction.flow == Flow::compute) [[likely]] {
      compute(instruction, lanes);
      continue;
    }

    switch (instruction.flow) {
      case Flow::compute:
      case Flow::effect: instruction.handler(instruction, *this, lanes); continue;
      case Flow::collective:
        if (const LaneMask awaited = missing_members(instruction, lanes); awaited != 0) {
          add_path({pc - 1, lanes, awaited});
          break;
        }
        instruction.handler(instruction, *this, lanes);
        continue;
      case Flow::branch:
        if (instruction.source_count != 0) {
          branch_by_index(instruction, lanes);
        } else if (lanes == path.lanes && paths_.empty() && instructions_left_ != 0) {
          note_run(path.pc, pc);
          path.pc = pc = kernel.labels[instruction.immediate];
          continue;
        } else {
          add_path({kernel.labels[instruction.immediate], lanes});
        }
        break;
      case Flow::barrier: at_barrier_.push_back({pc - 1, lanes}); break;
      case Flow::exit: live_ &= ~lanes; break;
    }
    // `lanes` have left this path. Those that the guard held back go on.
    path.lanes &= ~lanes;
    break;
  }
  note_run(path.pc, pc);
  add_path({pc, path.lanes});
}

void Warp::note_run(uint32_t first, uint32_t end) {
  instructions_left_ -= std::min<uint64_t>(instructions_left_, end - first);
  if (block_.observer != nullptr) block_.observer->ran(first, end);
}

LaneMask Warp::apply_guard(const Instruction& instruction, LaneMask lanes) const {
  require_defined(instruction, instruction.guard, lanes, "a condition");
  const LaneMask set = registers_.true_lanes(instruction.guard);
  return lanes & (instruction.guard_negated ? ~set : set);
}

inline void Warp::run_handler(const Instruction& instruction, LaneMask lanes) {
  const bool is_vectorised = instruction.vectorised != nullptr && (lanes & (lanes - 1)) != 0;
  const Handler handler = is_vectorised ? instruction.vectorised : instruction.handler;
  if (instruction.form.rounding == Rounding::nearest) [[likely]] {
    handler(instruction, *this, lanes);
  } else {
    const HostRounding rounding(instruction.form.rounding);
    handler(instruction, *this, lanes);
  }
}

inline void Warp::compute(const Instruction& instruction, LaneMask lanes) {
  LaneMask sound = lanes;
  for (int i = 0; i < 4; ++i) sound &= registers_.defined(instruction.sources[i]);
  if (sound != lanes) [[unlikely]] {
    compute_with_undefined(instruction, lanes, sound);
    return;
  }
  run_handler(instruction, lanes);
  registers_.mark_defined(instruction.results[0], lanes);
  for (int i = 1; i < instruction.result_count; ++i) registers_.mark_defined(instruction.results[i], lanes);
}

[[gnu::noinline]] void Warp::compute_with_undefined(const Instruction& instruction, LaneMask lanes,
                                                    LaneMask sound) {
  Definedness spread = spread_undefined(instruction, *this, lanes & ~sound);
  run_handler(instruction, lanes);
  for (int i = 0; i < instruction.result_count; ++i) {
    for (LaneMask& piece : spread.results[i]) piece |= sound;
    registers_.mark(instruction.results[i], lanes, spread.results[i], instruction.result_bits, spread.cause);
  }
}

LaneMask Warp::missing_members(const Instruction& instruction, LaneMask lanes) const {
  const RegisterIndex index = instruction.sources[instruction.source_count - 1];
  require_defined(instruction, index, lanes, "a member mask");
  const auto mask_of = [&masks = registers_.low(index)](int lane) { return masks[lane]; };
  if (lanes_where([&](int lane) { return mask_of(lane) == kAllLanes; }) == kAllLanes) return live_ & ~lanes;
  LaneMask members = 0;
  for_each_lane(lanes, [&](int lane) {
    const LaneMask mask = mask_of(lane);
    if ((mask & lane_bit(lane)) == 0) {
      fail(FaultKind::divergence, instruction, lane,
           fmt::format("is not in its own member mask {:#x}", mask));
    }
    const int leader = std::countr_zero(mask & lanes);
    if (mask != mask_of(leader)) {
      fail(FaultKind::divergence, instruction, lane,
           fmt::format("has the member mask {:#x}, but lane {} has {:#x}", mask, leader, mask_of(leader)));
    }
    members |= mask;
  });
  return members & live_ & ~lanes;
}

void Warp::branch_by_index(const Instruction& instruction, LaneMask lanes) {
  require_defined(instruction, instruction.sources[0], lanes, "a branch");
  for_each_lane(lanes, [&](int lane) {
    const uint32_t index = registers_.low(instruction.sources[0])[lane];
    if (index >= instruction.form.option) {
      fail(FaultKind::trap, instruction, lane,
           fmt::format("branches to target {} of {}", index, instruction.form.option));
    }
    add_path({block_.kernel.labels[instruction.immediate + index], lane_bit(lane)});
  });
}

void Warp::fail(FaultKind kind, const Instruction& instruction, int lane, const std::string& what) const {
  fault(kind, "kernel '{}', {}, PTX line {}: {}", block_.kernel.name, describe(lane), instruction.line, what);
}

void Warp::fail_undefined(const Instruction& instruction, RegisterIndex index, int lane,
                          const char* use) const {
  const Cause cause = registers_.cause(index, lane);
  std::string origin;
  if (cause.kind == Cause::unset_register) {
    origin = fmt::format("register {}, which was never set", block_.kernel.register_names[cause.detail]);
  } else if (cause.kind == Cause::absent_lane) {
    origin = fmt::format("what PTX line {} read from lane {}, which took no part in the shuffle", cause.line,
                         cause.detail);
  } else {
    const Space space = cause.kind == Cause::shared_memory ? Space::shared : Space::local;
    origin = fmt::format("what PTX line {} read from {}, which held no defined value", cause.line,
                         block_.addresses.describe(generic_base(space) + cause.detail));
  }
  fail(FaultKind::uninitialised, instruction, lane, fmt::format("{} depends on {}", use, origin));
}

}  // namespace gradplan::simulator

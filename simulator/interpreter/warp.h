#pragma once

#include <string>
#include <vector>

#include "simulator/fault.h"
#include "simulator/interpreter/async_copies.h"
#include "simulator/interpreter/block.h"
#include "simulator/interpreter/register_file.h"

namespace gradplan::simulator {

/// Up to 32 threads that run each instruction together, which is what makes the interpreter quick. Where they
/// branch apart, the path at the earliest instruction runs first, so that paths meet again.
class Warp {
 public:
  struct Path {
    uint32_t pc = 0;
    LaneMask lanes = 0;
    LaneMask awaited = 0;  ///< The lanes that a collective instruction at `pc` still needs.
  };

  Warp(Block& block, uint32_t first_thread);

  void start_block(uint64_t instruction_limit);
  /// Runs until every thread has exited or waits at a barrier, or until the limit is reached.
  void run();
  void leave_barrier();

  const std::vector<Path>& at_barrier() const { return at_barrier_; }
  bool is_cut_short() const { return !paths_.empty(); }
  LaneMask live() const { return live_; }
  LaneMask exited() const { return present_ & ~live_; }

  // What handlers use.

  Block& block() { return block_; }
  RegisterFile& registers() { return registers_; }
  const RegisterFile& registers() const { return registers_; }
  PartialBarriers& partial_barriers() { return partial_barriers_; }
  AsyncCopies& async_copies() { return async_copies_; }
  uint32_t thread(int lane) const { return first_thread_ + static_cast<uint32_t>(lane); }
  std::string describe(int lane) const { return block_.describe_thread(block_.memory.now(), thread(lane)); }

  /// That of lane 0.
  Accessor accessor(Space space) const {
    return {.thread = first_thread_,
            .now = block_.memory.now(),
            .horizon = space == Space::shared ? block_.starts.back() : block_.starts.front(),
            .block_start = block_.starts.back(),
            .last_barrier = block_.last_barrier,
            .partial = &partial_barriers_,
            .fences = &block_.fences};
  }

  /// Faults if the register is undefined in one of `lanes`. `use` completes "... depends on".
  void require_defined(const Instruction& instruction, RegisterIndex index, LaneMask lanes,
                       const char* use) const {
    const LaneMask undefined = lanes & ~registers_.defined(index);
    if (undefined != 0) fail_undefined(instruction, index, std::countr_zero(undefined), use);
  }

  /// Throws a Fault that names the kernel, the block, the thread and the PTX line.
  [[noreturn]] void fail(FaultKind kind, const Instruction& instruction, int lane,
                         const std::string& what) const;

 private:
  [[noreturn]] void fail_undefined(const Instruction& instruction, RegisterIndex index, int lane,
                                   const char* use) const;
  Bits special_value(const SpecialRegister& special, int lane) const;
  void add_path(Path path);
  void run_path(Path path, uint32_t meeting_pc);
  LaneMask apply_guard(const Instruction& instruction, LaneMask lanes) const;
  void note_run(uint32_t first, uint32_t end);
  void run_handler(const Instruction& instruction, LaneMask lanes);
  void compute(const Instruction& instruction, LaneMask lanes);
  void compute_with_undefined(const Instruction& instruction, LaneMask lanes, LaneMask sound);
  LaneMask missing_members(const Instruction& instruction, LaneMask lanes) const;
  void branch_by_index(const Instruction& instruction, LaneMask lanes);

  Block& block_;
  uint32_t first_thread_;
  LaneMask present_;
  LaneMask live_ = 0;
  RegisterFile registers_;
  std::vector<Path> paths_;  ///< In order of `pc`, one for each.
  std::vector<Path> at_barrier_;
  PartialBarriers partial_barriers_;
  AsyncCopies async_copies_;
  uint64_t instructions_left_ = 0;
};

}  // namespace gradplan::simulator

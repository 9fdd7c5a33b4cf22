#include "tests/simulator/interpreter/launch.h"

#include <algorithm>
#include <bit>

#include "tests/simulator/interpreter/block.h"
#include "tests/simulator/interpreter/warp.h"

namespace gradplan::simulator {
namespace {

BarrierKind kind_of(const Instruction& barrier) { return static_cast<BarrierKind>(barrier.form.option); }

bool is_same_barrier(const Instruction& a, const Instruction& b) {
  return &a == &b ||
         (kind_of(a) == BarrierKind::unaligned && kind_of(b) == kind_of(a) && a.immediate == b.immediate);
}

/// Needs every thread to have exited or to wait at a barrier. Returns that barrier, or null if all have
/// exited.
const Instruction* find_barrier(const Block& block, const std::vector<Warp>& warps) {
  const auto waiter =
      std::ranges::find_if(warps, [](const Warp& warp) { return !warp.at_barrier().empty(); });
  if (waiter == warps.end()) return nullptr;
  const Warp::Path& first = waiter->at_barrier().front();
  const Instruction& barrier = block.kernel.instructions[first.pc];
  const auto diverge = [&](const Warp& warp, LaneMask lanes, const std::string& instead) {
    waiter->fail(
        FaultKind::divergence, barrier, std::countr_zero(first.lanes),
        fmt::format("waits at a barrier, but {} {}", warp.describe(std::countr_zero(lanes)), instead));
  };
  for (const Warp& warp : warps) {
    if (warp.exited() != 0) diverge(warp, warp.exited(), "has exited");
    for (const Warp::Path& path : warp.at_barrier()) {
      const Instruction& other = block.kernel.instructions[path.pc];
      if (is_same_barrier(barrier, other)) continue;
      diverge(warp, path.lanes, fmt::format("waits at another, at PTX line {}", other.line));
    }
  }
  return &barrier;
}

/// Needs every thread to wait at `barrier`.
void reduce_at_barrier(const Instruction& barrier, const Block& block, std::vector<Warp>& warps) {
  Bits count = 0;
  for (Warp& warp : warps) {
    warp.require_defined(barrier, barrier.sources[0], warp.live(), "a barrier's reduction");
    for_each_lane(warp.live(), [&](int lane) { count += warp.registers()[barrier.sources[0]][lane] & 1; });
  }
  const bool holds =
      kind_of(barrier) == BarrierKind::all ? count == ptx::volume(block.launch.block) : count != 0;
  for (Warp& warp : warps) {
    warp.registers()[barrier.results[0]].fill(kind_of(barrier) == BarrierKind::count ? count : holds);
    warp.registers().mark_defined(barrier.results[0], warp.live());
  }
}

void run_block(Block& block, std::vector<Warp>& warps) {
  block.last_barrier = block.memory.advance_time();
  block.starts.push_back(block.last_barrier);
  block.addresses.start_block();
  for (Warp& warp : warps) {
    warp.start_block();
    warp.run();
  }
  while (const Instruction* barrier = find_barrier(block, warps)) {
    if (barrier->result_count != 0) reduce_at_barrier(*barrier, block, warps);
    block.last_barrier = block.memory.advance_time();
    for (Warp& warp : warps) {
      warp.leave_barrier();
      warp.run();
    }
  }
}

}  // namespace

uint64_t run_kernel(const Kernel& kernel, const Launch& launch, DeviceMemory& memory) {
  Block block{kernel, launch, memory, AddressMap(kernel, launch, memory)};
  std::vector<Warp> warps;
  for (uint32_t first = 0; first < ptx::volume(launch.block); first += kWarpSize)
    warps.emplace_back(block, first);
  for (uint64_t i = 0; i < ptx::volume(launch.grid); ++i) run_block(block, warps);
  return block.instructions_run;
}

}  // namespace gradplan::simulator

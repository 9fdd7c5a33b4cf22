#include "tests/simulator/interpreter/launch.h"

#include <algorithm>
#include <bit>

#include "tests/simulator/interpreter/block.h"
#include "tests/simulator/interpreter/warp.h"

namespace gradplan::simulator {
namespace {

bool is_same_barrier(const Instruction& a, const Instruction& b) {
  return &a == &b || (a.form.option == 0 && b.form.option == 0 && a.immediate == b.immediate);
}

/// Needs every thread to have exited or to wait at a barrier. Returns false if all have exited.
bool check_barrier(const Block& block, const std::vector<Warp>& warps) {
  const auto waiter =
      std::ranges::find_if(warps, [](const Warp& warp) { return !warp.at_barrier().empty(); });
  if (waiter == warps.end()) return false;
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
  return true;
}

void run_block(Block& block, std::vector<Warp>& warps) {
  block.last_barrier = block.memory.advance_time();
  block.starts.push_back(block.last_barrier);
  block.addresses.start_block();
  for (Warp& warp : warps) {
    warp.start_block();
    warp.run();
  }
  while (check_barrier(block, warps)) {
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

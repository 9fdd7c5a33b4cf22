#include "simulator/interpreter/launch.h"

#include <algorithm>

#include "simulator/interpreter/barriers.h"
#include "simulator/interpreter/block.h"
#include "simulator/interpreter/warp.h"

namespace gradplan::simulator {
namespace {

std::vector<Warp> make_warps(Block& block) {
  std::vector<Warp> warps;
  for (uint32_t first = 0; first < ptx::volume(block.launch.block); first += kWarpSize)
    warps.emplace_back(block, first);
  return warps;
}

/// Returns whether the block reached its end.
bool run_block(Block& block, std::vector<Warp>& warps, uint64_t index, uint64_t instruction_limit) {
  block.start(index);
  for (Warp& warp : warps) warp.start_block(instruction_limit / warps.size());
  Barriers barriers(block, warps);
  do {
    for (Warp& warp : warps) warp.run();
    if (std::ranges::any_of(warps, &Warp::is_cut_short)) return false;
  } while (barriers.open());
  return true;
}

}  // namespace

void run_kernel(const Kernel& kernel, const Launch& launch, DeviceMemory& memory) {
  Block block{kernel, launch, memory, AddressMap(kernel, launch, memory)};
  std::vector<Warp> warps = make_warps(block);
  for (uint64_t i = 0; i < ptx::volume(launch.grid); ++i) run_block(block, warps, i, kNoInstructionLimit);
}

std::vector<uint64_t> run_blocks(const Kernel& kernel, const Launch& launch, DeviceMemory& memory,
                                 std::span<const uint64_t> blocks, uint64_t instruction_limit,
                                 Observer* observer) {
  Block block{kernel, launch, memory, AddressMap(kernel, launch, memory), observer};
  std::vector<Warp> warps = make_warps(block);
  std::vector<uint64_t> abandoned;
  for (const uint64_t index : blocks) {
    if (index >= ptx::volume(launch.grid)) {
      fault(FaultKind::api_misuse, "kernel '{}' has no block {}, as its grid has {}", kernel.name, index,
            ptx::volume(launch.grid));
    }
    if (!run_block(block, warps, index, instruction_limit)) abandoned.push_back(index);
    if (observer != nullptr) observer->ended_block();
  }
  return abandoned;
}

}  // namespace gradplan::simulator

#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "simulator/interpreter/kernel.h"
#include "simulator/memory/device_memory.h"

namespace gradplan::simulator {

struct Launch {
  ptx::Extent grid{1, 1, 1};
  ptx::Extent block{1, 1, 1};
  uint64_t dynamic_shared_bytes = 0;
  std::vector<std::byte> parameters;  ///< Laid out as Kernel::parameters says.
};

/// Runs every block to its end. Throws a Fault at the first bug. The caller has checked the launch against
/// the device's limits.
void run_kernel(const Kernel& kernel, const Launch& launch, DeviceMemory& memory);

/// Watches blocks run. An instruction is given by its position in the kernel.
class Observer {
 public:
  virtual ~Observer() = default;

  /// A warp has run the instructions from `first` up to `end`.
  virtual void ran(uint32_t first, uint32_t end) = 0;
  /// Lane i has touched the address `access.offsets[i] + shift`.
  virtual void accessed(uint32_t instruction, Space space, const WarpAccess& access, uint64_t shift) = 0;
  virtual void ended_block() = 0;
};

constexpr uint64_t kNoInstructionLimit = std::numeric_limits<uint64_t>::max();

/// As run_kernel, for the blocks with these indices only. A block is abandoned once its warps have run about
/// `instruction_limit` instructions in all. Returns those that were.
std::vector<uint64_t> run_blocks(const Kernel& kernel, const Launch& launch, DeviceMemory& memory,
                                 std::span<const uint64_t> blocks,
                                 uint64_t instruction_limit = kNoInstructionLimit,
                                 Observer* observer = nullptr);

}  // namespace gradplan::simulator

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tests/simulator/interpreter/kernel.h"
#include "tests/simulator/memory/device_memory.h"

namespace gradplan::simulator {

struct Launch {
  ptx::Extent grid{1, 1, 1};
  ptx::Extent block{1, 1, 1};
  uint64_t dynamic_shared_bytes = 0;
  std::vector<std::byte> parameters;  ///< Laid out as Kernel::parameters says.
};

/// Runs every block to its end, and returns how many instructions the threads ran in all. Throws a Fault at
/// the first bug. The caller has checked the launch against the device's limits.
uint64_t run_kernel(const Kernel& kernel, const Launch& launch, DeviceMemory& memory);

}  // namespace gradplan::simulator

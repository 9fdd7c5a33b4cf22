#pragma once

#include <string>
#include <vector>

#include "tests/simulator/interpreter/address_map.h"
#include "tests/simulator/interpreter/launch.h"

namespace gradplan::simulator {

/// The block that is running, and what its warps share.
struct Block {
  const Kernel& kernel;
  const Launch& launch;
  DeviceMemory& memory;
  AddressMap addresses;
  std::vector<Epoch> starts;  ///< When each block of the launch began. This block is the last.
  Epoch last_barrier = 0;
  uint64_t instructions_run = 0;

  uint64_t index() const { return starts.size() - 1; }

  /// "block (1,0,0), thread (33,0,0)", for the block that was running at `epoch`.
  std::string describe_thread(Epoch epoch, uint32_t thread) const;
};

/// The coordinates of the `index`th block of a grid, or thread of a block.
ptx::Extent coordinates(uint64_t index, const ptx::Extent& extent);

}  // namespace gradplan::simulator

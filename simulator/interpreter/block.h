#pragma once

#include <string>
#include <vector>

#include "simulator/interpreter/address_map.h"
#include "simulator/interpreter/launch.h"
#include "simulator/memory/fence_order.h"

namespace gradplan::simulator {

/// The block that is running, and what its warps share.
struct Block {
  const Kernel& kernel;
  const Launch& launch;
  DeviceMemory& memory;
  AddressMap addresses;
  Observer* observer = nullptr;
  FenceOrder fences;
  std::vector<uint64_t> indices;  ///< Of each block of the launch that has begun. This block is the last.
  std::vector<Epoch> starts;      ///< When each of them began.
  Epoch last_barrier = 0;
  bool has_async_copies = false;

  /// Becomes the block with this index.
  void start(uint64_t index);

  /// "block (1,0,0), thread (33,0,0)", for the block that was running at `epoch`.
  std::string describe_thread(Epoch epoch, uint32_t thread) const;
};

/// The coordinates of the `index`th block of a grid, or thread of a block.
ptx::Extent coordinates(uint64_t index, const ptx::Extent& extent);

}  // namespace gradplan::simulator

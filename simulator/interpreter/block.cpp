#include "simulator/interpreter/block.h"

#include <fmt/core.h>

#include <algorithm>

namespace gradplan::simulator {

ptx::Extent coordinates(uint64_t index, const ptx::Extent& extent) {
  if (index < extent[0]) return {static_cast<uint32_t>(index), 0, 0};
  return {static_cast<uint32_t>(index % extent[0]), static_cast<uint32_t>(index / extent[0] % extent[1]),
          static_cast<uint32_t>(index / extent[0] / extent[1])};
}

void Block::start(uint64_t index) {
  last_barrier = memory.advance_time();
  indices.push_back(index);
  starts.push_back(last_barrier);
  addresses.start_block();
  fences.start_block();
  has_async_copies = false;
}

std::string Block::describe_thread(Epoch epoch, uint32_t thread) const {
  const uint64_t block = indices[std::ranges::upper_bound(starts, epoch) - starts.begin() - 1];
  const ptx::Extent b = coordinates(block, launch.grid);
  const ptx::Extent t = coordinates(thread, launch.block);
  return fmt::format("block ({},{},{}), thread ({},{},{})", b[0], b[1], b[2], t[0], t[1], t[2]);
}

}  // namespace gradplan::simulator

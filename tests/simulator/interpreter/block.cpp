#include "tests/simulator/interpreter/block.h"

#include <fmt/core.h>

#include <algorithm>

namespace gradplan::simulator {

ptx::Extent coordinates(uint64_t index, const ptx::Extent& extent) {
  if (index < extent[0]) return {static_cast<uint32_t>(index), 0, 0};
  return {static_cast<uint32_t>(index % extent[0]), static_cast<uint32_t>(index / extent[0] % extent[1]),
          static_cast<uint32_t>(index / extent[0] / extent[1])};
}

std::string Block::describe_thread(Epoch epoch, uint32_t thread) const {
  const auto block = static_cast<uint64_t>(std::ranges::upper_bound(starts, epoch) - starts.begin() - 1);
  const ptx::Extent b = coordinates(block, launch.grid);
  const ptx::Extent t = coordinates(thread, launch.block);
  return fmt::format("block ({},{},{}), thread ({},{},{})", b[0], b[1], b[2], t[0], t[1], t[2]);
}

}  // namespace gradplan::simulator

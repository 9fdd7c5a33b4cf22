#pragma once

#include <vector>

#include "simulator/memory/access_history.h"

namespace gradplan::simulator {

struct Instruction;

/// The `cp.async` copies that a warp has started and not yet waited for. Each lane has its own groups.
struct AsyncCopies {
  struct Copy {
    const Instruction* instruction = nullptr;
    WarpAccess destination;
    uint64_t shift = 0;        ///< From an offset to its generic address.
    PerLane<uint32_t> groups;  ///< How many groups each lane had committed before.
  };

  std::vector<Copy> in_flight;
  PerLane<uint32_t> committed{};
};

}  // namespace gradplan::simulator

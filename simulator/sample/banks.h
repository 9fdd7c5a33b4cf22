#pragma once

#include <cstdint>

#include "simulator/lanes.h"

namespace gradplan::simulator {

/// The passes through shared memory that one instruction of a warp takes, and would take with no conflicts.
struct Wavefronts {
  uint64_t actual = 0;
  uint64_t ideal = 0;

  bool operator==(const Wavefronts&) const = default;
};

/// There are 32 banks of 4 bytes, and each serves one word in a pass. A warp is served whole for accesses of
/// up to 4 bytes, in halves for 8, and in quarters for 16. With `may_pair`, as for `ld`, twice as many lanes
/// are served together if every lane reads what lane ^ 1 does, or every lane what lane ^ 2 does.
Wavefronts count_wavefronts(const PerLane<uint32_t>& addresses, LaneMask lanes, uint32_t bytes,
                            bool may_pair);

}  // namespace gradplan::simulator

#pragma once

#include <array>
#include <cstdint>

#include "simulator/lanes.h"

namespace gradplan::simulator {

class FenceOrder;

/// Logical time. It advances at each launch, block, barrier and fence. Blocks run one after another, and so
/// do the warps of a block between two barriers.
using Epoch = uint32_t;

/// For each warp of a block: a time before which all its accesses are ordered.
using WarpEpochs = std::array<Epoch, 32>;

/// What the barriers for part of a block have ordered before one warp's next access.
struct PartialBarriers {
  struct AmongLanes {
    Epoch epoch = 0;
    LaneMask lanes = 0;
  };

  WarpEpochs warps{};
  PerLane<AmongLanes> lanes{};  ///< Each lane's last barrier with part of its warp.
};

/// A thread, and which earlier accesses a real GPU would order before its own.
struct Accessor {
  uint32_t thread = 0;
  Epoch now = 0;
  /// Accesses before this belong to an earlier launch, or to another block's shared memory.
  Epoch horizon = 0;
  Epoch block_start = 0;
  Epoch last_barrier = 0;
  const PartialBarriers* partial = nullptr;
  const FenceOrder* fences = nullptr;

  /// The accessor so many lanes further.
  Accessor in_lane(int lane) const {
    Accessor other = *this;
    other.thread += lane;
    return other;
  }

  /// Whether it follows all that any thread did at `epoch`.
  bool follows_all(Epoch epoch) const {
    return epoch < horizon || (epoch >= block_start && epoch < last_barrier);
  }

  /// Whether program order and barriers put it after what thread `other` did at `epoch`.
  bool follows(Epoch epoch, uint32_t other) const {
    if (follows_all(epoch)) return true;
    if (epoch < block_start) return false;
    if (other == thread || epoch < partial->warps[other / kWarpSize]) return true;
    const PartialBarriers::AmongLanes& barrier = partial->lanes[thread % kWarpSize];
    return epoch < barrier.epoch && other / kWarpSize == thread / kWarpSize &&
           has_lane(barrier.lanes, other % kWarpSize);
  }
};

}  // namespace gradplan::simulator

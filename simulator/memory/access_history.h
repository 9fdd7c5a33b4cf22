#pragma once

#include <cstdint>
#include <optional>

#include "simulator/memory/accessor.h"
#include "simulator/memory/sparse_array.h"

namespace gradplan::simulator {

enum class AccessKind : uint8_t {
  read,
  cached_read,  ///< `ld.global.nc`, which sees no write of its own launch, not even its own thread's.
  write,
  atomic,
};

constexpr bool writes(AccessKind kind) { return kind == AccessKind::write || kind == AccessKind::atomic; }

/// What the lanes of a warp do to one region with one instruction.
struct WarpAccess {
  /// Aligned to `bytes`, rounded up to a power of two. A lane that takes no part repeats another's offset.
  PerLane<uint64_t> offsets;
  LaneMask lanes;
  uint32_t bytes;  ///< At most 16.
  AccessKind kind;
};

/// An earlier access that `lane` races with.
struct Conflict {
  int lane = 0;
  Epoch epoch = 0;
  uint32_t thread = 0;
  bool wrote = false;
};

/// Finds races, whatever the order in which the threads happened to run.
class AccessHistory {
 public:
  explicit AccessHistory(uint64_t bytes)
      : vectors_(bytes / 16 + 1), words_(4 * (bytes / 16 + 1)), bytes_(16 * (bytes / 16 + 1)) {}

  /// `warp` is the accessor of lane 0.
  std::optional<Conflict> record(const WarpAccess& access, const Accessor& warp);

 private:
  /// Reads or atomics that do not order each other. Two threads are enough: a later writer differs from one.
  struct Visit {
    Epoch epoch;
    uint16_t thread;
    uint16_t other_thread : 14;
    uint16_t atomic : 1;
    uint16_t split : 1;  ///< In a cell's `write`: each quarter has had a cell of its own since `epoch`.
  };
  struct Cell {
    Visit write;
    Visit read;
  };
  class Recorder;

  // Memory is watched in the largest pieces that the launch has not yet accessed a part of.
  SparseArray<Cell> vectors_;
  SparseArray<Cell> words_;
  SparseArray<Cell> bytes_;
};

}  // namespace gradplan::simulator

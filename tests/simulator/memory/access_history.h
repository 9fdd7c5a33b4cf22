#pragma once

#include <cstdint>
#include <optional>

#include "tests/simulator/memory/sparse_array.h"

namespace gradplan::simulator {

/// Logical time. It advances at each launch, block and barrier. Blocks run one after another, and so do the
/// warps of a block between two barriers.
using Epoch = uint32_t;

enum class AccessKind : uint8_t {
  read,
  cached_read,  ///< `ld.global.nc`, which sees no write of its own launch, not even its own thread's.
  write,
  atomic,
};

/// A thread, and which earlier accesses a real GPU would order before its own.
struct Accessor {
  uint16_t thread = 0;
  Epoch now = 0;
  Epoch horizon =
      0;  ///< Accesses before this belong to an earlier launch, or to another block's shared memory.
  Epoch block_start = 0;
  Epoch last_barrier = 0;
  Epoch last_warp_barrier = 0;
  uint32_t warp_barrier_lanes = 0;
};

struct Conflict {
  Epoch epoch = 0;
  uint16_t thread = 0;
  bool wrote = false;
};

/// Finds races, whatever the order in which the threads happened to run.
class AccessHistory {
 public:
  explicit AccessHistory(uint64_t bytes) : words_((bytes + 3) / 4), bytes_(bytes + 3) {}

  /// Notes an access that is aligned to its size. Returns an earlier one that it races with.
  std::optional<Conflict> record(uint64_t offset, uint32_t bytes, AccessKind kind, const Accessor& accessor);

 private:
  /// Reads or atomics that do not order each other. Two threads are enough: a later writer differs from one.
  struct Visit {
    Epoch epoch;
    uint16_t thread;
    uint16_t other_thread : 14;
    uint16_t atomic : 1;
    uint16_t split : 1;  ///< In a word's `write`: each byte has had a cell of its own since `epoch`.
  };
  struct Cell {
    Visit write;
    Visit read;
  };

  static std::optional<Conflict> find_conflict(const Visit& visit, bool wrote, const Accessor& accessor);
  static void join(Visit& visit, const Accessor& accessor);
  static std::optional<Conflict> record(Cell& cell, AccessKind kind, const Accessor& accessor);

  SparseArray<Cell> words_;
  SparseArray<Cell> bytes_;
};

}  // namespace gradplan::simulator

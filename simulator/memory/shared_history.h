#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "simulator/memory/access_history.h"

namespace gradplan::simulator {

/// Spares the history of shared memory most reads, and misses no race.
///
/// Between two barriers, a tiled kernel reads one part of shared memory many times and writes another. So
/// reads far from any write wait in a list, which the next barrier drops. They enter the history only if a
/// write comes near them first.
class SharedHistory {
 public:
  SharedHistory(AccessHistory& history, uint64_t bytes) : history_(history), read_(bytes), written_(bytes) {}

  std::optional<Conflict> record(const WarpAccess& access, const Accessor& warp);

  /// Call this at the start of a block, and at each barrier for all of it.
  void forget();
  /// Call this before a barrier for part of the block changes what an accessor follows.
  void catch_up();

 private:
  /// A set of 16-byte pieces. A range runs from the byte `first` to the byte `last`.
  class Coverage {
   public:
    explicit Coverage(uint64_t bytes) : words_(bytes / kWordBytes + 1) {}

    void add(uint32_t first, uint32_t last);
    bool meets(uint32_t first, uint32_t last) const;
    void clear();

   private:
    static constexpr uint32_t kPieceBytes = 16;
    static constexpr uint32_t kWordBytes = 64 * kPieceBytes;

    static uint64_t bits_in_word(uint32_t word, uint32_t first, uint32_t last);

    std::vector<uint64_t> words_;
  };

  struct Read {
    PerLane<uint32_t> offsets;
    LaneMask lanes;
    uint32_t bytes;
    Accessor warp;
  };

  AccessHistory& history_;
  std::vector<Read> waiting_;
  Coverage read_;  ///< By those that wait.
  Coverage written_;
};

}  // namespace gradplan::simulator

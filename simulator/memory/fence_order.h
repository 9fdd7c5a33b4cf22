#pragma once

#include <bitset>
#include <map>
#include <utility>
#include <vector>

#include "simulator/memory/accessor.h"

namespace gradplan::simulator {

class AccessHistory;

/// The one way to order two blocks of a launch: an access, a releasing fence and an atomic in the first; then
/// an atomic that reads the same word, an acquiring fence and an access in the second. Within a block, each
/// step follows the last by program order or by a barrier.
class FenceOrder {
 public:
  /// A region, and the index of four bytes in it.
  using Word = std::pair<const AccessHistory*, uint64_t>;

  void start_block();

  /// `warp` is the accessor of lane 0. Its time must be later than that of the accesses to release.
  void release(const Accessor& warp, LaneMask lanes);
  void acquire(const Accessor& warp, LaneMask lanes);

  /// `observes` says that the thread receives the old value.
  void note_atomic(Word word, const Accessor& accessor, bool observes);

  /// Whether what `thread` of an earlier block did at `epoch` comes before the accessor.
  bool orders(Epoch epoch, uint32_t thread, const Accessor& accessor) const;
  /// Whether the accessor follows an atomic of its own block that read the word.
  bool has_observed(Word word, const Accessor& accessor) const;

 private:
  static constexpr int kMaxThreads = 1024;

  struct Fence {
    Accessor warp;
    LaneMask lanes = 0;
    WarpEpochs warps{};
  };

  /// One block's accesses before these times have been released.
  struct Released {
    Epoch block = 0;
    WarpEpochs warps{};
    std::map<uint32_t, Epoch> threads;
  };

  /// The first time that each of some threads of this block did a thing.
  class Events {
   public:
    void add(const Accessor& accessor);
    bool any_precedes(const Accessor& accessor) const;

   private:
    std::bitset<kMaxThreads> threads_;
    std::vector<std::pair<Epoch, uint32_t>> times_;
  };

  struct Observed {
    Events atomics;
    Events fences;
  };

  std::vector<Fence> fences_;
  std::map<Word, Observed> observed_;
  std::map<Word, std::map<Epoch, Released>> released_;  ///< By the start of the block.
};

}  // namespace gradplan::simulator

#pragma once

#include <memory>

#include "runtime/cuda/streams.h"

namespace gradplan::runtime::cuda {

/// A step, or the part of it between two pauses, as one CUDA graph, with its loops unrolled. Only a loop that
/// would add thousands of nodes is cut out: some of its trips make a graph that is launched again and again,
/// which works because a loop's counter is in the arena.
class Replay {
 public:
  /// Captures what `queue` puts on `stream`. Nothing runs.
  Replay(const Device& device, const plan::Variant& variant, const Stretch& whole, CUstream stream,
         const std::function<void(const Stretch&)>& queue);

  void launch(CUstream stream) const { launch(pieces_, stream); }

  /// A graph, or else smaller pieces.
  struct Piece {
    int64_t repeats = 1;
    std::shared_ptr<CUgraphExec_st> graph;
    std::vector<Piece> pieces;
  };

 private:
  void launch(const std::vector<Piece>& pieces, CUstream stream) const;

  const Driver& driver_;
  std::vector<Piece> pieces_;
};

}  // namespace gradplan::runtime::cuda

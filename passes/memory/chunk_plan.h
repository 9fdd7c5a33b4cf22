#pragma once

#include <unordered_map>

#include "passes/fusion/storage.h"
#include "passes/memory/dimensions.h"
#include "passes/memory/ties.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// Loops over chunks that stand for some of a block's ops.
///
/// Cutting one value along an axis cuts its neighbours along theirs, and so on through the block. Whatever
/// needs all chunks of a value, such as batch statistics, ends a *phase*. Each phase can be one loop. A
/// late value needs all that its pause does, so no loop holds work from both sides of one.
struct ChunkPlan {
  struct Phase {
    int64_t trips = 1;               ///< With 1 it is not a loop.
    std::vector<const ir::Op*> ops;  ///< In program order. The cheap ones may be in several phases.
    ir::Values results;              ///< What it hands on, whole.
  };

  std::unordered_map<const ir::Op*, Dimension> cuts;
  std::vector<Phase> phases;
  int64_t parts = 0;  ///< Of every axis that is cut. Trips that do not divide it leave the last chunk short.
  double worth = 0;   ///< The bytes saved, discounted for the time that this takes.

  /// Whether `user` takes its operand `index` in the very chunks that the operand's op makes.
  bool flows(const ir::Op& user, size_t index) const;
};

/// What the plans for all blocks of a function share.
struct ChunkContext {
  const ir::IdSet& stored;
  const Settings& settings;
  double peak_bytes = 0;           ///< Of the whole function. Saving a sliver of it is not worth a loop.
  ir::IdTable<int32_t> positions;  ///< Of each op in its own block.
  Ties ties;
};

/// Makes the plans for one block, in which late values follow their pauses. Each takes time in proportion to
/// the block.
class ChunkPlanner {
 public:
  ChunkPlanner(const ir::Block& block, ChunkContext& context);

  /// The plan that follows from cutting `seed` along `dimension`, or an empty one if that has no worth.
  ChunkPlan plan(const ir::Op& seed, const Dimension& dimension);
  /// Whether an earlier plan cut the op's result along `axis`, so that it is no new seed.
  bool has_cut(const ir::Op& op, int64_t axis) const;

 private:
  class Attempt;

  struct Use {
    ir::Value value;
    int32_t source = 0;  ///< The position of its op, or -1 for a value from outside the block.
  };

  /// What is known of an op, whatever the plan.
  struct Node {
    const ir::Op* op = nullptr;
    std::vector<Use> uses;  ///< Its operands, and then what its regions capture.
    std::vector<int32_t> users;
    int32_t pause = -1;  ///< The position of the pause before a late value or another pause.
    bool tests_tie = false;
    uint32_t cut_axes = 0;  ///< A bit for each axis that has_cut().
    // The rest is filled in when a plan first reaches the op.
    bool is_described = false;
    std::vector<Dimension> dimensions;
    double bytes = 0;
    double time = 0;
    bool is_stored = false;
    bool is_free = false;  ///< A source or a view.
    bool is_contraction = false;
  };

  const Node& described(int32_t position);

  const ChunkContext& context_;
  std::vector<Node> nodes_;  ///< By position.
  std::vector<Tie> ties_;
};

}  // namespace gradplan::passes

#pragma once

#include <unordered_map>

#include "passes/fusion/storage.h"
#include "passes/memory/dimensions.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// Loops over chunks that stand for some of a block's ops.
///
/// Cutting one value along an axis cuts its neighbours along theirs, and so on through the block. Whatever
/// needs all chunks of a value, such as batch statistics, ends a *phase*. Each phase can be one loop.
struct ChunkPlan {
  struct Phase {
    int64_t trips = 1;               ///< With 1 it is not a loop.
    std::vector<const ir::Op*> ops;  ///< In program order. The cheap ones may be in several phases.
    ir::Values results;              ///< What it hands on, whole.
  };

  std::unordered_map<const ir::Op*, Dimension> cuts;
  std::vector<Phase> phases;
  double worth = 0;  ///< The bytes saved, discounted for the time that this takes.

  /// Whether `user` takes its operand `index` in the very chunks that the operand's op makes.
  bool flows(const ir::Op& user, size_t index) const;
};

/// A block's data flow. An op goes by its position.
struct BlockIndex {
  explicit BlockIndex(const ir::Block& block);

  struct Use {
    ir::Value value;
    int64_t source = 0;  ///< Negative for a value from outside the block.
  };

  std::unordered_map<const ir::Op*, size_t> positions;
  std::vector<std::vector<Use>> uses;  ///< Each op's operands, and then what its regions capture.
  ir::ValueMap<std::vector<const ir::Op*>> users;
};

/// What plans for one block share.
struct ChunkContext {
  const ir::Block& block;
  const ir::IdSet& stored;
  const Settings& settings;
  double peak_bytes = 0;  ///< Of the whole function. Saving a sliver of it is not worth a loop.
  BlockIndex index{block};
};

/// The plan that follows from cutting `seed` along `dimension`. Of one that has no worth, only `cuts` is
/// right.
ChunkPlan plan_chunks(const ChunkContext& context, const ir::Op& seed, const Dimension& dimension);

}  // namespace gradplan::passes

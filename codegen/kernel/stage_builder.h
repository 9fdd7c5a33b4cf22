#pragma once

#include <map>

#include "codegen/kernel/kernel.h"
#include "passes/target_traits.h"

namespace gradplan::codegen {

/// One trip's part of a buffer.
struct Row {
  BufferId whole = 0;
  std::function<Indices(const Indices&)> place_of;
};

/// Where stored values are, while one function is lowered.
struct LoweringContext {
  Program& program;
  std::vector<std::byte>& constants;
  ir::ValueMap<BufferId> buffers;
  /// A loop's rows that have not been copied to their own buffers, and are read where they lie.
  std::map<BufferId, Row> rows;
  const passes::TargetTraits& traits;
};

/// The buffer among the plan's constants that holds a `tensor` op's elements.
BufferId add_tensor(LoweringContext& context, const ir::Op& tensor);

/// The stage that computes `value` into `target`, from the values in context.buffers. Movement ops become
/// index arithmetic, and axes are split where that removes a division. A contraction whose operand still has
/// no affine address comes out as a plain reduction.
Stage build_stage(LoweringContext& context, ir::Value value, BufferId target);

}  // namespace gradplan::codegen

#pragma once

#include <map>

#include "codegen/kernel/kernel.h"

namespace llvm {
class IRBuilderBase;
class Value;
}  // namespace llvm

namespace gradplan::codegen {

/// What the code of one tile has at hand.
struct TileContext {
  Program& program;
  const Kernel& kernel;
  llvm::IRBuilderBase& builder;
  std::map<BufferId, llvm::Value*> pointers;
  std::vector<llvm::Value*> origins;  ///< For each grid axis, an i64.
  /// Within the counted loop, whether this is its first step. Null elsewhere.
  llvm::Value* is_first_step = nullptr;
  /// The counters of the open loops, from the outermost, if addresses are to be built up loop by loop.
  std::vector<llvm::Value*> counters;
  bool narrows_indices = false;  ///< Index arithmetic is 32-bit wherever that is enough.
};

using StageEmitter = std::function<void(const Stage& stage)>;

/// Emits the tile whose number is the integer `tile`: its loops and its stages. `after_stage`, if set, is
/// called between stages.
void emit_tile(TileContext& context, llvm::Value* tile, const StageEmitter& emit_stage,
               const std::function<void()>& after_stage = {});

/// Whether the current step is the short last one of a grid axis.
llvm::Value* is_short_step(TileContext& context, int64_t grid_axis);

/// Calls `emit` with the positions of each of the stage's axes in a step: once for full steps, and again,
/// under a branch, for each ragged edge of the grid. So all of its loop bounds are constants.
void for_each_edge(TileContext& context, const Stage& stage,
                   const std::function<void(const ir::Ints&)>& emit);

/// for (i = begin; i < end; i += step) body(i), on integers of one type. With `may_be_empty` false the first
/// test is left out.
void emit_loop(llvm::IRBuilderBase& builder, llvm::Value* begin, llvm::Value* end, int64_t step,
               const std::function<void(llvm::Value*)>& body, bool may_be_empty = false);

/// Runs `body`, and again for as long as it gives true.
void emit_repeat(llvm::IRBuilderBase& builder, const std::function<llvm::Value*()>& body);

void emit_if(llvm::IRBuilderBase& builder, llvm::Value* condition, const std::function<void()>& then,
             const std::function<void()>& otherwise = {});

/// A variable in the function's entry block, which the optimizer turns into registers.
class Variable {
 public:
  Variable(llvm::IRBuilderBase& builder, llvm::Value* initial);
  llvm::Value* get() const;
  void set(llvm::Value* value) const;

 private:
  llvm::IRBuilderBase* builder_;
  llvm::Value* address_;
};

}  // namespace gradplan::codegen

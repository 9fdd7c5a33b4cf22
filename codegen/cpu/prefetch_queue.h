#pragma once

#include <optional>

#include "codegen/cpu/machine.h"
#include "codegen/llvm/tile_emitter.h"

namespace gradplan::codegen::cpu {

/// Packing and the stages after a contraction mostly wait for memory, which is idle while the contraction
/// runs. So each step lists the cache lines that the tile touches next, and asks for a few of them between
/// its products.
class PrefetchQueue {
 public:
  /// Emits the code that fills the queue for the current step.
  PrefetchQueue(TileContext& context, const Stage& contraction, const Machine& machine);

  /// Emits the requests that are due in the time of so many scalar products.
  void request(int64_t products) const;

 private:
  llvm::IRBuilderBase& builder_;
  double lines_per_product_ = 0;
  std::optional<Variable> next_;
  llvm::Value* end_ = nullptr;
};

/// Asks for a cache line to come to L2. Any address will do.
void emit_prefetch(llvm::IRBuilderBase& builder, llvm::Value* address);

}  // namespace gradplan::codegen::cpu

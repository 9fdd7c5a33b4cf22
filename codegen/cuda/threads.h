#pragma once

#include "codegen/emit/point_emitter.h"
#include "codegen/kernel/loops.h"

/// How the threads of a block divide work and talk to each other.
namespace gradplan::codegen::cuda {

/// These two are i64.
llvm::Value* block_number(llvm::IRBuilderBase& builder);
llvm::Value* thread_number(llvm::IRBuilderBase& builder);

void synchronize_block(llvm::IRBuilderBase& builder);

/// The value in the lane whose number differs by the bits of `distance`.
llvm::Value* exchange(llvm::IRBuilderBase& builder, llvm::Value* value, int64_t distance);
llvm::Value* from_first_lane(llvm::IRBuilderBase& builder, llvm::Value* value);
/// An i32 with a bit for each lane's `condition`.
llvm::Value* ballot(llvm::IRBuilderBase& builder, llvm::Value* condition);

int64_t points_in(const std::vector<Loop>& loops);

/// Runs `body` with `point` at every `step`-th point of `loops` from `first`, which is below `step` unless it
/// is past the end. The innermost loop changes fastest.
void share_out(llvm::IRBuilderBase& builder, const std::vector<Loop>& loops, Point& point, llvm::Value* first,
               int64_t step, const std::function<void()>& body);

}  // namespace gradplan::codegen::cuda

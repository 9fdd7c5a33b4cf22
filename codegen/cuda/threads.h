#pragma once

#include "codegen/kernel/loops.h"
#include "codegen/llvm/point_emitter.h"

/// How the threads of a block divide work and talk to each other.
namespace gradplan::codegen::cuda {

/// The block that runs a tile.
struct Block {
  int64_t threads = 0;
  llvm::Value* shared = nullptr;    ///< The start of its shared memory.
  llvm::Value* exchange = nullptr;  ///< See exchange_bytes().
};

/// These two are i32.
llvm::Value* block_number(llvm::IRBuilderBase& builder);
llvm::Value* thread_number(llvm::IRBuilderBase& builder);

/// (number / step) mod count, in the type of `number`.
llvm::Value* digit_of(llvm::IRBuilderBase& builder, llvm::Value* number, int64_t step, int64_t count);
/// For an integer that is not negative.
llvm::Value* is_below(llvm::IRBuilderBase& builder, llvm::Value* number, int64_t bound);

void synchronize_block(llvm::IRBuilderBase& builder);
void synchronize_warp(llvm::IRBuilderBase& builder);

/// The value in the lane whose number differs by the bits of `distance`.
llvm::Value* exchange(llvm::IRBuilderBase& builder, llvm::Value* value, int64_t distance);
llvm::Value* from_first_lane(llvm::IRBuilderBase& builder, llvm::Value* value);
/// An i32 with a bit for each lane's `condition`.
llvm::Value* ballot(llvm::IRBuilderBase& builder, llvm::Value* condition);

/// Runs `body` for `first`, an i32 or i64 that is below `step` unless it is past the end, and for every
/// `step`-th number after it that is below `count`. The numbers are i32 if they fit.
void for_each_share(llvm::IRBuilderBase& builder, llvm::Value* first, int64_t count, int64_t step,
                    const std::function<void(llvm::Value*)>& body);

/// Moves `point` to the one of `loops` with this number. The innermost loop changes fastest, and its
/// positions are `lanes` apart.
void move_to(llvm::IRBuilderBase& builder, const std::vector<Loop>& loops, llvm::Value* number, Point& point,
             int64_t lanes = 1);

/// The two together.
void share_out(llvm::IRBuilderBase& builder, const std::vector<Loop>& loops, Point& point, llvm::Value* first,
               int64_t step, const std::function<void()>& body, int64_t lanes = 1);

}  // namespace gradplan::codegen::cuda

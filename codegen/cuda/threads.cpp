#include "codegen/cuda/threads.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/IntrinsicsNVPTX.h>

#include "codegen/cuda/machine.h"
#include "codegen/cuda/thread_map.h"

namespace gradplan::codegen::cuda {
namespace {

using llvm::Value;

constexpr unsigned kAllLanes = ~0U;

Value* shuffle(llvm::IRBuilderBase& builder, llvm::Intrinsic::ID id, Value* value, int64_t lane) {
  llvm::Type* type = value->getType();
  const unsigned bits = type->getScalarSizeInBits();
  Value* integer = builder.CreateBitCast(value, builder.getIntNTy(bits));
  Value* result = llvm::Constant::getNullValue(integer->getType());
  for (unsigned shift = 0; shift < bits; shift += 32) {
    Value* word = builder.CreateZExtOrTrunc(builder.CreateLShr(integer, shift), builder.getInt32Ty());
    word = builder.CreateIntrinsic(
        id, {builder.getInt32(kAllLanes), word, builder.getInt32(lane), builder.getInt32(kWarpThreads - 1)});
    result = builder.CreateOr(result,
                              builder.CreateShl(builder.CreateZExtOrTrunc(word, integer->getType()), shift));
  }
  return builder.CreateBitCast(result, type);
}

}  // namespace

Value* block_number(llvm::IRBuilderBase& builder) {
  return builder.CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_ctaid_x, {});
}

Value* thread_number(llvm::IRBuilderBase& builder) {
  llvm::CallInst* number = builder.CreateIntrinsic(llvm::Intrinsic::nvvm_read_ptx_sreg_tid_x, {});
  // With a known upper bound, LLVM removes many comparisons and divisions.
  const auto threads = builder.GetInsertBlock()->getParent()->getFnAttributeAsParsedInteger("nvvm.reqntid");
  number->addRangeRetAttr({llvm::APInt(32, 0), llvm::APInt(32, threads)});
  return number;
}

Value* digit_of(llvm::IRBuilderBase& builder, Value* number, int64_t step, int64_t count) {
  const auto like = [&](int64_t value) { return llvm::ConstantInt::get(number->getType(), value); };
  return count == 1 ? like(0) : builder.CreateURem(builder.CreateUDiv(number, like(step)), like(count));
}

Value* is_below(llvm::IRBuilderBase& builder, Value* number, int64_t bound) {
  return builder.CreateICmpULT(number, llvm::ConstantInt::get(number->getType(), bound));
}

void synchronize_warp(llvm::IRBuilderBase& builder) {
  builder.CreateIntrinsic(llvm::Intrinsic::nvvm_bar_warp_sync, {builder.getInt32(kAllLanes)});
}

void synchronize_block(llvm::IRBuilderBase& builder) {
  builder.CreateIntrinsic(llvm::Intrinsic::nvvm_barrier_cta_sync_aligned_all, {builder.getInt32(0)});
}

Value* exchange(llvm::IRBuilderBase& builder, Value* value, int64_t distance) {
  return shuffle(builder, llvm::Intrinsic::nvvm_shfl_sync_bfly_i32, value, distance);
}

Value* from_first_lane(llvm::IRBuilderBase& builder, Value* value) {
  return shuffle(builder, llvm::Intrinsic::nvvm_shfl_sync_idx_i32, value, 0);
}

Value* ballot(llvm::IRBuilderBase& builder, Value* condition) {
  return builder.CreateIntrinsic(llvm::Intrinsic::nvvm_vote_ballot_sync,
                                 {builder.getInt32(kAllLanes), condition});
}

void for_each_share(llvm::IRBuilderBase& builder, Value* first, int64_t count, int64_t step,
                    const std::function<void(Value*)>& body) {
  llvm::IntegerType* type = builder.getIntNTy(count < INT32_MAX / 2 ? 32 : 64);
  first = builder.CreateZExtOrTrunc(first, type);
  if (count > step) {
    emit_loop(builder, first, llvm::ConstantInt::get(type, count), step, body);
  } else {
    emit_if(builder, is_below(builder, first, count), [&] { body(first); });
  }
}

void move_to(llvm::IRBuilderBase& builder, const std::vector<Loop>& loops, Value* number, Point& point,
             int64_t lanes) {
  for (size_t i = loops.size(); i-- > 0;) {
    Value* extent = llvm::ConstantInt::get(number->getType(), loops[i].extent);
    Value* position = i > 0 ? builder.CreateURem(number, extent) : number;
    // 64-bit division is many times slower, so only the product is wide.
    position = builder.CreateZExt(position, builder.getInt64Ty());
    point[loops[i].axis] = {i + 1 == loops.size() ? builder.CreateNUWMul(position, builder.getInt64(lanes))
                                                  : position};
    number = builder.CreateUDiv(number, extent);
  }
}

void share_out(llvm::IRBuilderBase& builder, const std::vector<Loop>& loops, Point& point, Value* first,
               int64_t step, const std::function<void()>& body, int64_t lanes) {
  // A thread keeps its place in the inner loops that its steps go round whole. What depends on those alone,
  // such as a channel's scale, can then leave the loop.
  auto inner = loops.end();
  int64_t places = 1;
  while (inner != loops.begin() && inner - 1 != loops.begin() && step % (places * (inner - 1)->extent) == 0)
    places *= (--inner)->extent;
  const std::vector<Loop> moving(loops.begin(), inner);
  if (inner != loops.end())
    move_to(builder, {inner, loops.end()}, digit_of(builder, first, 1, places), point, lanes);
  Value* turn = builder.CreateUDiv(first, llvm::ConstantInt::get(first->getType(), places));
  for_each_share(builder, turn, points_in(moving), step / places, [&](Value* number) {
    move_to(builder, moving, number, point, inner == loops.end() ? lanes : 1);
    body();
  });
  for (const Loop& loop : loops) point[loop.axis] = {};
}

}  // namespace gradplan::codegen::cuda

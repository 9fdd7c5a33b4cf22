#include "codegen/cuda/threads.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/IntrinsicsNVPTX.h>

#include "codegen/cuda/schedule.h"

namespace gradplan::codegen::cuda {
namespace {

using llvm::Value;

constexpr unsigned kAllLanes = ~0U;

Value* special_register(llvm::IRBuilderBase& builder, llvm::Intrinsic::ID id) {
  return builder.CreateZExt(builder.CreateIntrinsic(id, {}), builder.getInt64Ty());
}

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
  return special_register(builder, llvm::Intrinsic::nvvm_read_ptx_sreg_ctaid_x);
}

Value* thread_number(llvm::IRBuilderBase& builder) {
  return special_register(builder, llvm::Intrinsic::nvvm_read_ptx_sreg_tid_x);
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

int64_t points_in(const std::vector<Loop>& loops) {
  int64_t count = 1;
  for (const Loop& loop : loops) count *= loop.extent;
  return count;
}

void share_out(llvm::IRBuilderBase& builder, const std::vector<Loop>& loops, Point& point, Value* first,
               int64_t step, const std::function<void()>& body) {
  const int64_t count = points_in(loops);
  const auto at = [&](Value* number) {
    // 64-bit division is many times slower.
    if (count <= INT32_MAX) number = builder.CreateTrunc(number, builder.getInt32Ty());
    for (size_t i = loops.size(); i-- > 0;) {
      Value* extent = llvm::ConstantInt::get(number->getType(), loops[i].extent);
      point[loops[i].axis] = {
          builder.CreateZExt(i > 0 ? builder.CreateURem(number, extent) : number, builder.getInt64Ty())};
      number = builder.CreateUDiv(number, extent);
    }
    body();
  };
  if (count <= step) {
    emit_if(builder, builder.CreateICmpULT(first, builder.getInt64(count)), [&] { at(first); });
  } else {
    emit_loop(builder, first, builder.getInt64(count), step, at);
  }
  for (const Loop& loop : loops) point[loop.axis] = {};
}

}  // namespace gradplan::codegen::cuda

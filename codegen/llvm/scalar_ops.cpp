#include "codegen/llvm/scalar_ops.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include <limits>
#include <map>

#include "codegen/llvm/division.h"
#include "codegen/llvm/math.h"
#include "ir/conditions.h"
#include "ir/indexing.h"

namespace gradplan::codegen {
namespace {

using llvm::IRBuilderBase;
using llvm::Value;

bool is_signed(DType dtype) { return dtype == DType::i64 || dtype == DType::i32; }

const std::map<const ir::OpDef*, Value* (*)(IRBuilderBase&, Value*)> kSeries{
    {&ir::kExp, emit_exp},     {&ir::kExpm1, emit_expm1}, {&ir::kLog, emit_log},
    {&ir::kLog1p, emit_log1p}, {&ir::kTanh, emit_tanh},   {&ir::kLogistic, emit_logistic},
    {&ir::kErf, emit_erf},     {&ir::kSin, emit_sin},     {&ir::kCos, emit_cos}};

Value* emit_float(IRBuilderBase& b, const ir::OpDef& op, Value* x, Value* y) {
  if (const auto found = kSeries.find(&op); found != kSeries.end()) return found->second(b, x);
  const auto number = [&](double value) { return llvm::ConstantFP::get(x->getType(), value); };
  if (&op == &ir::kBits)
    return b.CreateBitCast(x, x->getType()->getWithNewType(b.getIntNTy(x->getType()->getScalarSizeInBits())));
  if (&op == &ir::kNeg) return b.CreateFNeg(x);
  if (&op == &ir::kAbs) return b.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x);
  if (&op == &ir::kFloor) return b.CreateUnaryIntrinsic(llvm::Intrinsic::floor, x);
  if (&op == &ir::kSqrt) return b.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, x);
  if (&op == &ir::kRsqrt) return b.CreateFDiv(number(1), emit_float(b, ir::kSqrt, x, x));
  if (&op == &ir::kSign) {
    Value* not_positive = b.CreateSelect(b.CreateFCmpOLT(x, number(0)), number(-1), number(0));
    return b.CreateSelect(b.CreateFCmpOGT(x, number(0)), number(1), not_positive);
  }
  if (&op == &ir::kAdd) return b.CreateFAdd(x, y);
  if (&op == &ir::kSub) return b.CreateFSub(x, y);
  if (&op == &ir::kMul) return b.CreateFMul(x, y);
  if (&op == &ir::kDiv) return b.CreateFDiv(x, y);
  if (&op == &ir::kPow) return emit_pow(b, x, y);
  if (&op == &ir::kFmod) return emit_fmod(b, x, y);
  if (&op == &ir::kMaximum || &op == &ir::kMinimum) {
    // The first select is one x86 instruction, and passes on a NaN in x.
    Value* extreme =
        b.CreateSelect(&op == &ir::kMaximum ? b.CreateFCmpOGT(y, x) : b.CreateFCmpOLT(y, x), y, x);
    return b.CreateSelect(b.CreateFCmpUNO(y, y), y, extreme);
  }
  if (&op == &ir::kEq) return b.CreateFCmpOEQ(x, y);
  if (&op == &ir::kNe) return b.CreateFCmpUNE(x, y);
  if (&op == &ir::kLt) return b.CreateFCmpOLT(x, y);
  internal_check(&op == &ir::kLe, "no code for {} on floats", op.name);
  return b.CreateFCmpOLE(x, y);
}

Value* emit_integer(IRBuilderBase& b, const ir::OpDef& op, DType dtype, Value* x, Value* y) {
  const auto number = [&](int64_t value) { return llvm::ConstantInt::getSigned(x->getType(), value); };
  const auto less = [&](Value* p, Value* q) {
    return is_signed(dtype) ? b.CreateICmpSLT(p, q) : b.CreateICmpULT(p, q);
  };
  if (&op == &ir::kNeg) return b.CreateNeg(x);
  if (&op == &ir::kNot) return b.CreateNot(x);
  if (&op == &ir::kAbs) return b.CreateSelect(less(x, number(0)), b.CreateNeg(x), x);
  if (&op == &ir::kSign) {
    Value* not_negative = b.CreateZExt(b.CreateICmpNE(x, number(0)), x->getType());
    return b.CreateSelect(less(x, number(0)), number(-1), not_negative);
  }
  if (&op == &ir::kAdd) return b.CreateAdd(x, y);
  if (&op == &ir::kSub) return b.CreateSub(x, y);
  if (&op == &ir::kMul) return b.CreateMul(x, y);
  if (&op == &ir::kFloorDiv) return emit_division(b, x, y, is_signed(dtype)).floored_quotient;
  if (&op == &ir::kFmod) return emit_division(b, x, y, is_signed(dtype)).truncated_remainder;
  if (&op == &ir::kAnd) return b.CreateAnd(x, y);
  if (&op == &ir::kOr) return b.CreateOr(x, y);
  if (&op == &ir::kXor) return b.CreateXor(x, y);
  if (&op == &ir::kShiftLeft || &op == &ir::kShiftRight) {
    Value* count = b.CreateAnd(y, number(8 * byte_size(dtype) - 1));
    return &op == &ir::kShiftLeft ? b.CreateShl(x, count) : b.CreateLShr(x, count);
  }
  if (&op == &ir::kMaximum) return b.CreateSelect(less(x, y), y, x);
  if (&op == &ir::kMinimum) return b.CreateSelect(less(y, x), y, x);
  if (&op == &ir::kEq) return b.CreateICmpEQ(x, y);
  if (&op == &ir::kNe) return b.CreateICmpNE(x, y);
  if (&op == &ir::kLt) return less(x, y);
  internal_check(&op == &ir::kLe, "no code for {} on integers", op.name);
  return b.CreateNot(less(y, x));
}

llvm::Type* widened(llvm::Type* element, int64_t lanes) {
  return lanes > 1 ? llvm::FixedVectorType::get(element, lanes) : element;
}

/// The bits of the narrow float that is nearest to an f32.
Value* emit_rounding(IRBuilderBase& b, Value* x, DType dtype) {
  llvm::Type* narrow = x->getType()->getWithNewType(b.getInt16Ty());
  if (dtype == DType::f16)
    return b.CreateBitCast(b.CreateFPTrunc(x, x->getType()->getWithNewType(b.getHalfTy())), narrow);
  if (b.GetInsertBlock()->getModule()->getTargetTriple().isNVPTX())
    return b.CreateBitCast(b.CreateFPTrunc(x, x->getType()->getWithNewType(b.getBFloatTy())), narrow);
  // On x86, LLVM would call a library.
  Value* bits = b.CreateBitCast(x, x->getType()->getWithNewType(b.getInt32Ty()));
  Value* half =
      b.CreateAdd(b.CreateAnd(b.CreateLShr(bits, 16), 1), llvm::ConstantInt::get(bits->getType(), 0x7fff));
  Value* rounded = b.CreateTrunc(b.CreateLShr(b.CreateAdd(bits, half), 16), narrow);
  return b.CreateSelect(b.CreateFCmpUNO(x, x), llvm::ConstantInt::get(narrow, 0x7fc0), rounded);
}

}  // namespace

llvm::Type* register_type(llvm::LLVMContext& context, DType dtype, int64_t lanes) {
  return dtype == DType::boolean ? widened(llvm::Type::getInt1Ty(context), lanes)
                                 : memory_type(context, dtype, lanes);
}

llvm::Type* memory_type(llvm::LLVMContext& context, DType dtype, int64_t lanes) {
  if (dtype == DType::f32) return widened(llvm::Type::getFloatTy(context), lanes);
  if (dtype == DType::f64) return widened(llvm::Type::getDoubleTy(context), lanes);
  return widened(llvm::Type::getIntNTy(context, 8 * byte_size(dtype)), lanes);
}

bool is_series(const ir::OpDef* op) { return kSeries.contains(op); }

int64_t lanes_of(const Value* value) {
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(value->getType());
  return vector != nullptr ? vector->getNumElements() : 1;
}

Value* emit_constant(llvm::LLVMContext& context, DType dtype, ir::Scalar value, int64_t lanes) {
  llvm::Type* type = register_type(context, dtype, lanes);
  if (is_narrow(dtype)) {
    internal_check(value.real == 0, "no code for a {} constant", to_string(dtype));
    return llvm::Constant::getNullValue(type);
  }
  return is_float(dtype) ? llvm::ConstantFP::get(type, value.real)
                         : llvm::ConstantInt::get(type, value.integer, is_signed(dtype));
}

Value* emit_identity(llvm::LLVMContext& context, const ir::OpDef& combine, DType dtype, int64_t lanes) {
  return emit_constant(context, dtype, ir::make_scalar(dtype, ir::identity_of(combine, dtype)), lanes);
}

Value* emit_convert(IRBuilderBase& builder, Value* x, DType from, DType to) {
  llvm::Type* type = register_type(builder.getContext(), to, lanes_of(x));
  if (is_narrow(to)) return emit_rounding(builder, x, to);
  if (from == DType::f16)
    return builder.CreateFPExt(builder.CreateBitCast(x, type->getWithNewType(builder.getHalfTy())), type);
  if (from == DType::bf16)
    return builder.CreateBitCast(
        builder.CreateShl(builder.CreateZExt(x, type->getWithNewType(builder.getInt32Ty())), 16), type);
  if (to == DType::boolean) {
    return emit_combine(builder, ir::kNe, from, x, llvm::Constant::getNullValue(x->getType()));
  }
  if (is_float(from) && is_float(to)) return builder.CreateFPCast(x, type);
  if (is_float(to)) return is_signed(from) ? builder.CreateSIToFP(x, type) : builder.CreateUIToFP(x, type);
  if (!is_float(from)) return builder.CreateIntCast(x, type, is_signed(from));
  llvm::Type* wide = register_type(builder.getContext(), DType::i64, lanes_of(x));
  return builder.CreateTrunc(builder.CreateIntrinsic(llvm::Intrinsic::fptosi_sat, {wide, x->getType()}, {x}),
                             type);
}

Value* emit_elementwise(IRBuilderBase& builder, const ir::OpDef& op, DType dtype,
                        std::span<Value* const> operands) {
  if (&op == &ir::kSelect) return builder.CreateSelect(operands[0], operands[1], operands[2]);
  return is_float(dtype) ? emit_float(builder, op, operands.front(), operands.back())
                         : emit_integer(builder, op, dtype, operands.front(), operands.back());
}

}  // namespace gradplan::codegen

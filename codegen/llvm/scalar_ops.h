#pragma once

#include <array>
#include <span>

#include "ir/op_def.h"

namespace llvm {
class IRBuilderBase;
class LLVMContext;
class Type;
class Value;
}  // namespace llvm

/// Elementwise ops on LLVM scalars or vectors. No fast-math flag is ever set, so a value that two kernels
/// both compute has the same bits in each, and on each target.
namespace gradplan::codegen {

/// The type in registers, as a vector if `lanes` is above 1. A boolean is i1, and a narrow float is its bits.
llvm::Type* register_type(llvm::LLVMContext& context, DType dtype, int64_t lanes = 1);
/// The type in memory. A boolean is i8.
llvm::Type* memory_type(llvm::LLVMContext& context, DType dtype, int64_t lanes = 1);
int64_t lanes_of(const llvm::Value* value);
/// Whether its code is a polynomial, as that of `exp` is.
bool is_series(const ir::OpDef* op);

llvm::Value* emit_constant(llvm::LLVMContext& context, DType dtype, ir::Scalar value, int64_t lanes = 1);
/// What a reduction by `combine` starts from.
llvm::Value* emit_identity(llvm::LLVMContext& context, const ir::OpDef& combine, DType dtype,
                           int64_t lanes = 1);
/// A narrow float converts only to and from f32, and takes no other op but `select`.
llvm::Value* emit_convert(llvm::IRBuilderBase& builder, llvm::Value* x, DType from, DType to);
/// Any elementwise op but `convert`, on operands of one width. `dtype` is the last operand's.
llvm::Value* emit_elementwise(llvm::IRBuilderBase& builder, const ir::OpDef& op, DType dtype,
                              std::span<llvm::Value* const> operands);
inline llvm::Value* emit_combine(llvm::IRBuilderBase& builder, const ir::OpDef& op, DType dtype,
                                 llvm::Value* x, llvm::Value* y) {
  return emit_elementwise(builder, op, dtype, std::array{x, y});
}

}  // namespace gradplan::codegen

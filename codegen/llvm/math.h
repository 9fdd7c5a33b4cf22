#pragma once

namespace llvm {
class IRBuilderBase;
class Value;
}  // namespace llvm

// Elementary functions, emitted inline at the builder's position.
//
// Each takes a float or a double, or a vector of either of any width, and returns the same type. The code has
// no call, table or gather. It uses only correctly rounded operations, whatever the builder's
// fast-math flags, so every target and width gives the same bits, NaN payloads aside. NaN, infinities, signed
// zeros, subnormals and overflow give C's results. docs/numerics.md has the measured errors.
namespace gradplan::codegen {

llvm::Value* emit_exp(llvm::IRBuilderBase& builder, llvm::Value* x);
llvm::Value* emit_expm1(llvm::IRBuilderBase& builder, llvm::Value* x);
llvm::Value* emit_log(llvm::IRBuilderBase& builder, llvm::Value* x);
llvm::Value* emit_log1p(llvm::IRBuilderBase& builder, llvm::Value* x);
llvm::Value* emit_tanh(llvm::IRBuilderBase& builder, llvm::Value* x);
/// 1 / (1 + exp(-x)), with a small relative error in the negative tail too.
llvm::Value* emit_logistic(llvm::IRBuilderBase& builder, llvm::Value* x);
llvm::Value* emit_erf(llvm::IRBuilderBase& builder, llvm::Value* x);

/// These two branch around the work that only large angles need, so they leave the builder in a new block.
llvm::Value* emit_sin(llvm::IRBuilderBase& builder, llvm::Value* x);
llvm::Value* emit_cos(llvm::IRBuilderBase& builder, llvm::Value* x);

/// `x` and `y` have the same type. This is the slowest by far: multiply where `y` is a small constant.
llvm::Value* emit_pow(llvm::IRBuilderBase& builder, llvm::Value* x, llvm::Value* y);

}  // namespace gradplan::codegen

#pragma once

namespace llvm {
class IRBuilderBase;
class Value;
}  // namespace llvm

/// Divisions on scalars or vectors that never trap, and call no library.
namespace gradplan::codegen {

struct IntegerDivision {
  llvm::Value* floored_quotient;
  llvm::Value* truncated_remainder;
};

/// Both are zero if `y` is, and an overflow wraps.
IntegerDivision emit_division(llvm::IRBuilderBase& builder, llvm::Value* x, llvm::Value* y, bool is_signed);

/// C's fmod, exactly. It loops while a quotient has more bits than the type's precision.
llvm::Value* emit_fmod(llvm::IRBuilderBase& builder, llvm::Value* x, llvm::Value* y);

}  // namespace gradplan::codegen

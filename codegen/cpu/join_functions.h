#pragma once

namespace llvm {
class Module;
}  // namespace llvm

namespace gradplan::codegen::cpu {

/// Moves each kernel's tiles into its entry. They are apart only so that their parameters can promise not to
/// alias. After the clean-up that gains nothing, and each function costs the back end time.
void join_functions(llvm::Module& module);

}  // namespace gradplan::codegen::cpu

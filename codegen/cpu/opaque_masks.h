#pragma once

namespace llvm {
class Module;
}

namespace gradplan::codegen::cpu {

/// Keeps AVX2's instruction selection from seeing into the mask of a load, unless all of it is constant. LLVM
/// 22 can take a part that it finds to be all off for all on, and then reads outside the buffer.
void make_masks_opaque(llvm::Module& module);

}  // namespace gradplan::codegen::cpu

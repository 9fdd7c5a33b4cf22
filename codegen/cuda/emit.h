#pragma once

#include "codegen/kernel/kernel.h"
#include "codegen/llvm/backend.h"

namespace gradplan::codegen::cuda {

/// Adds a scheduled kernel to `module`. It takes one pointer for each argument, runs one tile in each block,
/// and keeps its scratch in dynamic shared memory.
void emit_kernel(Program& program, const Kernel& kernel, const std::string& name, const Backend& backend,
                 llvm::Module& module);

}  // namespace gradplan::codegen::cuda

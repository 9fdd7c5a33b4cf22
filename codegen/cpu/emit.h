#pragma once

#include "codegen/cpu/machine.h"
#include "codegen/kernel/kernel.h"
#include "codegen/llvm/backend.h"

namespace gradplan::codegen::cpu {

/// Adds a scheduled kernel to `module`, as a plan::CpuKernelFunction called `name`.
void emit_kernel(Program& program, const Kernel& kernel, const std::string& name, const Machine& machine,
                 const Backend& backend, llvm::Module& module);

}  // namespace gradplan::codegen::cpu

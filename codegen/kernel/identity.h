#pragma once

#include <string>

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen {

/// A kernel with a program of its own, which holds all that decides the kernel's code and nothing else: no
/// name, no source line and no place in memory.
struct IsolatedKernel {
  IsolatedKernel(const Program& source_program, const Kernel& source);

  Program program;
  Kernel kernel;
};

/// Bytes that are equal for two kernels only if their isolated forms are, in any process.
std::string code_identity(const Program& program, const Kernel& kernel);

}  // namespace gradplan::codegen

#pragma once

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen {

/// A kernel's place in the plan.
using KernelNumber = std::function<int64_t(const Kernel&)>;

/// Completes the program's variant: a launch for each kernel, the loops, the
/// lifetime of each buffer, an offset for each one in the arena, and the commit point. Two buffers share
/// bytes only if the last launch that touches one comes before the first that touches the other. Returns the
/// arena's size.
int64_t plan_memory(Program& program, const KernelNumber& number_of, int64_t alignment);

}  // namespace gradplan::codegen

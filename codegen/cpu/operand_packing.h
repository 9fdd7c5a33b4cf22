#pragma once

#include "codegen/cpu/paired_terms.h"

namespace gradplan::codegen::cpu {

/// Copies the operands of the kernel's first stage, a blocked contraction, wherever it could not read them
/// fast in place. Afterwards neither has a guard or 16-bit elements, and the vector operand is contiguous
/// within each panel. Copies that each tile makes for itself become stages ahead of the contraction. A copy
/// that many tiles share is returned as a stage, to run before the kernel.
/// With `shares_copy`, so is any dense copy of the vector operand.
std::optional<Stage> pack_operands(Program& program, Kernel& kernel, const SecondFactors& seconds,
                                   bool shares_copy);

}  // namespace gradplan::codegen::cpu

#pragma once

#include "codegen/cpu/machine.h"
#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cpu {

/// Makes the program's kernels from `stages`, with their tile sizes and scratch. A contraction also gets a
/// register tile and packed operands, and one with too few results to run in parallel is split along its
/// reduction into partial sums.
void schedule(Program& program, std::vector<Stage> stages, const Machine& machine);

}  // namespace gradplan::codegen::cpu

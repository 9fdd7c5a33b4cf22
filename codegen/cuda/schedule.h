#pragma once

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cuda {

constexpr int64_t kWarpThreads = 32;

/// Makes the program's kernels from `stages`. A tile is a block, and its scratch is shared memory. A plain
/// matrix product goes to the library, with its generated kernel as the fallback.
void schedule(Program& program, std::vector<Stage> stages);

/// Whether a warp, rather than a thread, computes each result of the stage, or walks each line.
bool reduces_by_warp(Program& program, const Kernel& kernel, const Stage& stage);

/// Enough whole warps for the widest stage, up to a limit.
int64_t block_threads(Program& program, const Kernel& kernel);

}  // namespace gradplan::codegen::cuda

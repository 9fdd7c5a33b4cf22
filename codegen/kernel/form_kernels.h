#pragma once

#include "codegen/kernel/kernel.h"
#include "passes/target_traits.h"

namespace gradplan::codegen {

/// Groups `stages`, which are right if run in order, into the program's kernels. A stage joins a kernel that
/// it reads from, or whose loops read what it reads, when enough independent tiles remain and what they pass
/// between stages stays in cache, and moving it takes no more memory. A contraction always starts a kernel,
/// so later stages are its epilogue. A kernel for which `is_closed` holds takes only glued stages. The status
/// and state are never written by one kernel. Stores that nothing reads any more are dropped. Each grid axis
/// is left as a single tile. If the target reduces in two launches, a long reduction becomes a partial stage
/// and its finish.
void form_kernels(Program& program, std::vector<Stage> stages, const passes::TargetTraits& traits,
                  const std::function<bool(const Kernel&)>& is_closed = {});

}  // namespace gradplan::codegen

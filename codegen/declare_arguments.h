#pragma once

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen {

/// The kernel's arguments, with what the plan verifier checks: the bytes that its indices can reach in each
/// buffer, and the value that it means. `writes` counts, for each buffer, the kernels so far that write it.
std::vector<plan::Argument> declare_arguments(const Program& program, const Kernel& kernel, ir::Ints& writes);

}  // namespace gradplan::codegen

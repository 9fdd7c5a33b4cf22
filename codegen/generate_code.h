#pragma once

#include <span>
#include <string>
#include <vector>

#include "codegen/plan_builder.h"

namespace gradplan::codegen {

/// Each kernel's code, for Target::link. LLVM works on the kernels side by side.
std::vector<std::string> generate_code(std::span<const KernelSource> kernels, const Target& target);

}  // namespace gradplan::codegen

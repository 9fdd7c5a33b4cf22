#pragma once

#include <span>
#include <string>

#include "plan/plan.h"

namespace gradplan::codegen::cuda {

/// Joins PTX modules that each have one kernel, named kKernelSymbol, and gives those the kernels' names.
std::string link_ptx(std::span<const std::string> modules, std::span<const plan::Kernel> kernels);

}  // namespace gradplan::codegen::cuda

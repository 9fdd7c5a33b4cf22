#pragma once

#include "plan/plan.h"

namespace gradplan::codegen::cuda {

/// Gives a CUDA plan the machine code for its arch, so that no driver has to compile it. That takes the ptxas
/// that GRADPLAN_PTXAS names, or else one on the PATH that knows the arch. With neither, or if the variable
/// is empty, the plan stays as it is.
void add_cubin(plan::Plan& plan);

}  // namespace gradplan::codegen::cuda

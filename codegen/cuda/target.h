#pragma once

#include <memory>

#include "codegen/target.h"
#include "support/compile_options.h"

namespace gradplan::codegen::cuda {

/// NVIDIA GPUs from sm_80 on, which is also what an empty arch means. Throws UserError.
std::unique_ptr<Target> make_target(const CompileOptions& options);

}  // namespace gradplan::codegen::cuda

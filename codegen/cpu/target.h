#pragma once

#include <memory>

#include "codegen/target.h"
#include "support/compile_options.h"

namespace gradplan::codegen::cpu {

/// x86-64 with AVX2 or AVX-512. An empty arch means this machine's. Throws UserError.
std::unique_ptr<Target> make_target(const CompileOptions& options);

}  // namespace gradplan::codegen::cpu

#pragma once

#include <span>
#include <string>
#include <vector>

#include "codegen/code_cache.h"
#include "codegen/plan_builder.h"

namespace gradplan::codegen {

/// Each kernel's code, for Target::link. LLVM works side by side on those that the cache lacks. Each is
/// compiled alone, so its code depends on neither the cache nor the number of threads. `cache` may be null.
std::vector<std::string> generate_code(std::span<const KernelSource> kernels, const Target& target,
                                       const CodeCache* cache);

}  // namespace gradplan::codegen

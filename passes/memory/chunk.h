#pragma once

#include "ir/ir.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// Puts the ops around the largest values into `chunked` loops along one of their axes, where that keeps them
/// in cache, or saves a good share of the peak within settings.memory.chunk_overhead. Sums along that axis
/// become carried values, so their rounding changes; nothing else does. Needs lowered IR.
void chunk(ir::Function& function, const Settings& settings);

}  // namespace gradplan::passes

#pragma once

#include "codegen/cpu/machine.h"
#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cpu {

/// An ordinary store first reads its cache line. This marks the stores that are better off passing the cache
/// by. Needs the final kernels and strides.
void stream_stores(Program& program, const Machine& machine);

}  // namespace gradplan::codegen::cpu

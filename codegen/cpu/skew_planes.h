#pragma once

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cpu {

/// A stage that touches many planes of a buffer at once would find them all in the same few cache sets. This
/// pads such planes, in the arena and in scratch. Needs the final kernels.
void skew_planes(Program& program);

}  // namespace gradplan::codegen::cpu

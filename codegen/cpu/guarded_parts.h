#pragma once

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cpu {

/// A loop nest that joins a few parts along an axis, as a concatenation or the gradient of a split does,
/// computes every part at every point and then selects. This gives a nest for each part instead, which
/// computes that part alone. Any other nest comes back as it is.
std::vector<Stage> cut_into_parts(Program& program, const Kernel& kernel, const Stage& stage);

}  // namespace gradplan::codegen::cpu

#pragma once

#include "codegen/cuda/machine.h"
#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cuda {

/// Sorts the terms of each long scatter by destination, so that a result reads only its own run of them.
/// Otherwise every block would test every destination. The sort is a stable radix sort made of maps,
/// so its cost is linear in the terms and nothing is atomic.
void sort_scatters(Program& program, std::vector<Stage>& stages, const Machine& machine);

}  // namespace gradplan::codegen::cuda

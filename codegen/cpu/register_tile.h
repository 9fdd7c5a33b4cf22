#pragma once

#include "codegen/cpu/machine.h"
#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cpu {

/// Sets the contraction's register tile to the one with the least estimated time, and orders its product so
/// that the first operand is broadcast and the second is read in vectors. Where the vector axis runs through
/// both, as in a depthwise convolution, the first is read in vectors too. Leaves it unset if no axis can be
/// the vector axis. The operands are then loads, which for 16-bit floats packing has yet to widen.
void choose_register_tile(Program& program, Stage& stage, const Machine& machine);

}  // namespace gradplan::codegen::cpu

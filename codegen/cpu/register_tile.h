#pragma once

#include "codegen/cpu/machine.h"
#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cpu {

/// Sets the contraction's register tile to the one with the least estimated time, and orders its product so
/// that the first operand is broadcast and the second is read in vectors. Leaves it unset if every parallel
/// axis runs through both operands, since no load could then be reused.
void choose_register_tile(Program& program, Stage& stage, const Machine& machine);

}  // namespace gradplan::codegen::cpu

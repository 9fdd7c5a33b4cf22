#pragma once

#include <array>

#include "simulator/interpreter/register_file.h"

namespace gradplan::simulator {

/// Which pieces of an instruction's results are defined, and why the others are not.
struct Definedness {
  std::array<Pieces, 4> results{};
  Cause cause;
};

/// For an instruction that is about to compute, with an undefined source in each of `lanes`.
Definedness spread_undefined(const Instruction& instruction, Warp& warp, LaneMask lanes);

}  // namespace gradplan::simulator

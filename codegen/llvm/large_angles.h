#pragma once

#include "codegen/llvm/lanes.h"

namespace gradplan::codegen::math {

/// An angle as so many quarter turns and a remainder, in radians, of at most about an eighth of a turn.
struct Angle {
  Real quarter_turns;  ///< An integer, which is right modulo 4.
  Real remainder;
};

/// Splits any finite x of at least 1 in size, by Payne and Hanek's method. It takes many instructions.
Angle reduce_large_angle(Real x);

}  // namespace gradplan::codegen::math

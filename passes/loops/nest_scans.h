#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// Turns each long `scan` into a loop of loops, each of about the square root of its trips. A gradient then
/// keeps the carried values of only that many trips, and runs each trip once more. It must come before
/// differentiation.
void nest_scans(ir::Function& function);

}  // namespace gradplan::passes

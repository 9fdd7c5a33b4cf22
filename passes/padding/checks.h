#pragma once

#include "passes/padding/padded.h"

// Checks that pass over the padding, and report positions and limits by the run-time sizes. Within scans
// whose trips vary, `is_running` says whether this trip is real.
namespace gradplan::passes {

void check_padded(const ir::Op& old, const Padded& integers, ir::Value is_running, const Samples& samples,
                  Padding& padding);

/// The first operand holds a row-major position, which the plan will read by the shape at the bounds.
void check_padded_position(const ir::Op& old, ir::Values operands, ir::Value is_running,
                           const Samples& samples, Padding& padding);

}  // namespace gradplan::passes

#pragma once

#include "ir/ir.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// Under a tight budget, makes each convolution of large images a loop over *bands* of their rows. The bands
/// that it reads overlap, as its windows do. It computes them from whatever the image is a cheap map of, so
/// that the image itself is never stored. Needs lowered IR.
void cut_into_bands(ir::Function& function, const Settings& settings);

}  // namespace gradplan::passes

#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// Sets `winograd` on each convolution where nothing can tell that its results share their rounding errors
/// with their neighbours: learned weights between two normalizations over whole images. docs/numerics.md
/// gives the reasons. The gradients inherit the attribute, so this comes before differentiation.
void permit_winograd(ir::Module& module);

}  // namespace gradplan::passes

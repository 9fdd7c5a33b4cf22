#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// Removes each scan's carried values, rows and stacks that no effect depends on, with the ops that compute
/// them.
void prune_scans(ir::Function& function);

}  // namespace gradplan::passes

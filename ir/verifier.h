#pragma once

#include "ir/ir.h"

namespace gradplan::ir {

/// Checks that every op is well typed and uses only values in scope, that each function's interface agrees
/// with the module's state, and that the variants of an entry have the same outputs. Throws
/// UserError at the first fault.
void verify(const Module& module);

}  // namespace gradplan::ir

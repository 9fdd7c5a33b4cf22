#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// Moves each late value, and the ops that need it, behind the pause that it arrives after. Other passes put
/// such ops next to the `input` or `read`, at the top. Throws UserError if a pause needs one too early.
void defer_late(ir::Function& function);

}  // namespace gradplan::passes

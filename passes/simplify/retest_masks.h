#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// A ReLU's gradient tests its result. After a norm, whose own gradient reads the norm's input anyway, it
/// tests the ReLU's operand instead. That is computed again from the input, so one tensor fewer is read.
/// Needs lowered IR.
void retest_masks(ir::Function& function);

}  // namespace gradplan::passes

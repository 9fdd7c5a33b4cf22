#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// A write into a slice is a `select` over the whole tensor. Of several along one axis, a later slice takes
/// the part that was written there, and the whole becomes one `concat` where it is needed. So a loop that
/// fills a buffer does not carry it. Needs the IR as a frontend gives it.
void forward_writes(ir::Function& function);

}  // namespace gradplan::passes

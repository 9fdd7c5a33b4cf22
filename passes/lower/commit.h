#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// Makes a call a transaction in ordinary ops. The checks become one status (first failed check, position,
/// value) that `report`s hand to the runtime, and each write becomes select(status is clear, new, old). So
/// every update depends on every check, and a schedule may do it in place without knowing of either. The
/// first bad element is found by a reduction, so it does not depend on timing. IR that has reports already
/// gets its writes guarded afresh. In a function with a collective, every replica gets the same status.
/// Each pause gets this replica's own status of the checks before it.
void commit(ir::Function& function);

}  // namespace gradplan::passes

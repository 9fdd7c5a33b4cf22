#pragma once

#include "ir/ir.h"

/// A `checkpoint` only forbids keeping its values, so other passes may rewrite and differentiate across it.
namespace gradplan::passes {

/// Replaces each `checkpoint` with its ops, and a `forget` that remembers where they begin and end.
void open_checkpoints(ir::Function& function);

/// Removes each `forget`. A later op that uses a value between its captured values and its results gets a
/// copy that is computed again. Merging equal ops afterwards would undo this.
void recompute_checkpoints(ir::Function& function);

}  // namespace gradplan::passes

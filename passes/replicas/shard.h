#pragma once

#include "ir/ir.h"
#include "passes/settings.h"

namespace gradplan::passes {

/// Whether the tensor is of a kind and a size that may be sharded, or kept on the host.
bool is_movable(const StateVariable& variable);

/// Gives each replica one part of the state that the options name. The elementwise ops around that state then
/// work on the part alone: the `all_reduce` that feeds them becomes a `scatter_shards`, and a `gather_shards`
/// rebuilds what is needed whole, such as a parameter. So it serves any optimizer.
///
/// State that would differ between the replicas stays whole. With `shard_optimizer` that is a UserError.
/// Needs replicated, simplified IR.
void shard(ir::Module& module, const Settings& settings);

/// Gathers 16-bit floats where no more bits than those are needed. Needs mixed precision.
void narrow_gathers(ir::Function& function);

}  // namespace gradplan::passes

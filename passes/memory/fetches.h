#pragma once

#include "ir/ir.h"
#include "ir/tables.h"
#include "passes/settings.h"

/// State that is sharded or on the host is *fetched*: gathered, or copied in, where a step needs it.
namespace gradplan::passes {

/// Marks the state that the options keep on the host. Throws UserError if the target has no such memory.
void place_on_host(ir::Module& module, const Settings& settings);

/// Puts a copy after each `read` of state on the host, and before each `write`. Needs fused IR.
void copy_host_state(ir::Module& module, const Settings& settings);

struct Fetches {
  /// Needs fused IR.
  explicit Fetches(const ir::Block& block);

  /// The ops that fetch state, and all those between them and their `read`s.
  ir::IdSet feeders;
  /// Those but the `read`s, and the maps of state alone that follow them. To keep such a value for long would
  /// undo what sharding or moving the state has saved.
  ir::IdSet transient;
};

}  // namespace gradplan::passes

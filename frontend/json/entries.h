#pragma once

#include "frontend/json/evaluation.h"

namespace gradplan::frontend {

/// Builds a function for each member of `entries`, from the nodes that it needs and no others, with no dead
/// ops. `module` must hold the graph's state; that of optimizers and of random draws is added. Throws
/// UserError.
std::vector<std::unique_ptr<ir::Function>> build_entries(const Field& entries, const Graph& graph,
                                                         const Uses& uses, ir::Module& module);

}  // namespace gradplan::frontend

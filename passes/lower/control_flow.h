#pragma once

#include <optional>

#include "ir/ir.h"

namespace gradplan::passes {

/// A `cond` as both of its branches and a `select` of each result, so that a plan never has to decide what to
/// launch. The checks of the branch that is not taken pass.
ir::Values flatten_cond(ir::Builder& builder, const ir::Op& cond);

/// A `scan` that stacks what its body checks, and checks the stacks afterwards. Nothing if it has no check.
/// No access depends on a check, so this only delays the report.
std::optional<ir::Values> hoist_checks(ir::Builder& builder, const ir::Op& scan);

}  // namespace gradplan::passes

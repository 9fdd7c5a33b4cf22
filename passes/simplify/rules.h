#pragma once

#include "ir/ir.h"

/// Each function gives a simpler value for an op that is about to be built, or null. The op's operands are
/// already simple, and so is whatever a rule builds.
namespace gradplan::passes {

ir::Value simplify_elementwise(const ir::Op& op);
/// Movements, reductions and contractions.
ir::Value simplify_linear(const ir::Op& op);
/// `gather` and the scatters.
ir::Value simplify_indexing(const ir::Op& op);

/// Whether `value` is a constant equal to `number`.
bool is_constant(ir::Value value, double number);

}  // namespace gradplan::passes

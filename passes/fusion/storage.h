#pragma once

#include <unordered_set>

#include "ir/tables.h"
#include "passes/target_traits.h"

namespace gradplan::passes {

using ValueSet = std::unordered_set<ir::Value, ir::Value::Hash>;

/// The values that get memory. Every other one is computed again inside each of its users.
ir::IdSet choose_stored_values(const ir::Function& function, const TargetTraits& traits);

/// A movement whose elements lie in its operand with fixed steps, which a contraction can read in place.
bool is_view(const ir::Op& op);

/// Whether the op makes a whole line of results at once, and so is always stored.
bool is_walk(const ir::Op& op);

/// How many operand elements each result element of any other op of kind `reduction` combines, at most.
int64_t reduction_terms(const ir::Op& op);

/// A reduction with at most this many terms is written out, and so fuses like an elementwise op.
constexpr int64_t kMaxUnrolledTerms = 9;

}  // namespace gradplan::passes

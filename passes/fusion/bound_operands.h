#pragma once

#include "passes/fusion/storage.h"

/// Keeps each stored value to so many operands in memory, since a GPU's kernel takes a parameter for each.
namespace gradplan::passes {

/// A concatenation with the meaning of `old`, as a tree if it has many parts. That is also less work, since
/// each element tests every part of a concatenation.
ir::Value concat_in_groups(const ir::Op& old, ir::Values parts, const TargetTraits& traits);

/// If a concatenation is to store each part in its place, the length of the equal blocks that its parts are
/// cut into. One point of its stage stores an element of every block.
std::optional<int64_t> placed_block_length(const ir::Op& concat, const TargetTraits& traits);

/// Adds to `stored` until no op is computed from more than kMaxStoredOperands of them.
void bound_stored_operands(const ir::Function& function, ir::IdSet& stored);

constexpr size_t kMaxStoredOperands = 128;

}  // namespace gradplan::passes

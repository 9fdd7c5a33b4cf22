#pragma once

#include "frontend/json/call.h"

namespace gradplan::frontend {

/// A graph that nodes use as an operator. Its attributes are its sizes, so each use reads it anew.
struct Block {
  Field definition;
  Names inputs;
  Operator op;
  const Sizes* outer_sizes = nullptr;  ///< The description's.
  Blocks usable;                       ///< The blocks before it.
  int depth = 1;                       ///< One more than that of the deepest block that it uses.
};

/// The description's `blocks`. Borrows `sizes` and the JSON. Throws UserError.
std::vector<std::unique_ptr<Block>> read_blocks(const Field& section, const Sizes& sizes);

/// The operators that take a `block`.
const std::vector<Operator>& block_operators();

}  // namespace gradplan::frontend

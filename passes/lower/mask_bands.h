#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// The diagonals of a matrix from `low` to `high`, each named by its column less its row.
struct Band {
  static constexpr int64_t kFar = int64_t{1} << 60;

  int64_t low = -kFar;
  int64_t high = kFar;
};

/// A band outside which an attention's mask is -inf whatever the data, as far as its comparisons of positions
/// tell. Libraries build their causal and sliding masks that way, and join them with the padding's.
Band open_band(ir::Value mask);

}  // namespace gradplan::passes

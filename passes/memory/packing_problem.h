#pragma once

#include "passes/memory/packing.h"

namespace gradplan::passes {

/// Buffers that all take room, with their times made as few as can be: each time from 0 on stands for one
/// largest set of buffers that are alive together.
struct PackingProblem {
  explicit PackingProblem(std::vector<Lifetime> lifetimes);

  std::vector<Lifetime> buffers;
  std::vector<int64_t> live;  ///< The bytes alive at each time.
  int64_t floor = 0;          ///< The most of those.
};

}  // namespace gradplan::passes

#pragma once

#include "passes/target_traits.h"
#include "support/precision.h"

namespace gradplan::passes {

/// How much time the passes may spend to save memory. The default spends next to none.
struct MemoryEffort {
  double chunk_overhead = 0.03;  ///< The most that a loop over chunks may add to the time of what it holds.
  /// A later loop computes a value again, instead of reading it, if that takes fewer flops for each byte.
  double recompute_price = 12;
  double recompute_share = 0.02;         ///< The most that other recomputation may add to the time of a step.
  int64_t min_bytes = int64_t{2} << 20;  ///< Nothing smaller is worth any time.
  bool nests_scans = false;
  bool allows_winograd = true;  ///< Its transformed images are larger than the images.
};

struct Settings {
  Settings(const TargetTraits& target, const MemoryEffort& effort = {}) : traits(target), memory(effort) {}

  TargetTraits traits;
  MemoryEffort memory;
  /// Applies the rewrites that cost decides wherever they are possible, so that small tests reach them.
  bool forces_rewrites = false;
  int64_t replicas = 1;
  bool shards_optimizer = false;
  Precisions precision;
  bool checks_finite = false;
  bool traces_nan = false;
};

}  // namespace gradplan::passes

#pragma once

#include "plan/plan.h"
#include "support/strides.h"

namespace gradplan::runtime::cuda {

/// A tensor's place in a block on the device, and in the block's pinned copy on the host.
struct Extent {
  int64_t offset = 0;
  int64_t bytes = 0;
};

/// Puts a tensor at the aligned `end` of a block, and moves that on.
inline Extent append(int64_t& end, const TensorType& type, Strides strides) {
  const Extent extent{end, spanned_bytes(type, strides)};
  end += round_up(extent.bytes, plan::alignment(plan::Target::cuda));
  return extent;
}

}  // namespace gradplan::runtime::cuda

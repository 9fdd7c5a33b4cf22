#pragma once

#include "frontend/ops/indexing.h"

/// Operators that work out their own indices from the data. The rules of indexing.h apply.
namespace gradplan::ops {

/// How many elements along the last axis of `sorted` are below each of `values`, or with `right`, not above
/// it. `sorted` is a vector, or has the leading axes of `values`.
Value searchsorted(Value sorted, const Argument& values, bool right);
/// The elements of `source`, in order, in the places where `mask` holds.
Value masked_scatter(Value x, Value mask, Value source);

enum class BagMode : uint8_t { sum, mean, max };

struct BagOptions {
  BagMode mode = BagMode::mean;
  Value per_sample_weights;
  bool include_last_offset = false;
  std::optional<int64_t> padding_idx;  ///< That row is left out of every bag.
};

/// Combines the rows of `weight` at each run of `indices`. The runs start at `offsets`; an empty one is
/// zeros.
Value embedding_bag(Value weight, Value indices, Value offsets, const BagOptions& options);

}  // namespace gradplan::ops

#pragma once

#include "frontend/ops/indexing.h"

/// Pooling that reports or takes positions, which count through the pooled axes in row-major order. The rules
/// of ops.h apply.
namespace gradplan::ops {

Selection max_pool_with_indices(Value x, int64_t spatial, const PoolOptions& options);
Selection adaptive_max_pool(Value x, int64_t spatial, const Ints& output_size);
Value max_unpool(Value x, Value indices, const Ints& output_size);

/// `samples` is [batch, channels, spatial], and places the windows.
Selection fractional_max_pool(Value x, const Ints& kernel_size, const Ints& output_size, Value samples);

}  // namespace gradplan::ops

#pragma once

#include "frontend/ops/arguments.h"

namespace gradplan::ops {

/// The positions [begin, end) of an axis of size `extent` that adaptive pooling puts in one of `count`
/// windows.
inline std::pair<int64_t, int64_t> adaptive_window(int64_t window, int64_t count, int64_t extent) {
  return {window * extent / count, ceil_div((window + 1) * extent, count)};
}

/// Resizes one axis as adaptive average pooling does.
Value resize_by_averaging(const Checker& check, Value x, int64_t axis, int64_t size);

}  // namespace gradplan::ops

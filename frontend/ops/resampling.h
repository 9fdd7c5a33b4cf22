#pragma once

#include "frontend/ops/arguments.h"

namespace gradplan::ops {

/// Resizes one axis as adaptive average pooling does.
Value resize_by_averaging(const Checker& check, Value x, int64_t axis, int64_t size);

}  // namespace gradplan::ops

#pragma once

#include "passes/padding/padded.h"

namespace gradplan::passes {

/// A `resample` of `x`, whose axis is compact, by a table that changes with the sizes. It must be a flip, or
/// else differ only in its last rows, which keep their distance from the end: as when an image is doubled, or
/// padded by reflection.
ir::Value resample_padded(const ir::Op& old, ir::Value x, const Samples& samples, Padding& padding);

}  // namespace gradplan::passes

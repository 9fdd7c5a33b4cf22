#pragma once

#include "passes/padding/padded.h"

// The ops that move elements along a compact axis, by amounts that change with the sizes.
namespace gradplan::passes {

double value_of_pad(const ir::Op& op);

/// The padding of `x` holds the op's value.
ir::Value pad_padded(const ir::Op& old, ir::Value x, const Samples& samples, Padding& padding);
ir::Value slice_padded(const ir::Op& old, ir::Value x, const Samples& samples, Padding& padding);
/// Each part of a concatenation has brought its padding along.
ir::Value without_gaps(const ir::Op& old, ir::Value joined, const Samples& samples, Padding& padding);

}  // namespace gradplan::passes

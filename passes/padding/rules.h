#pragma once

#include "passes/padding/pad_axes.h"
#include "passes/padding/samples.h"

namespace gradplan::passes {

/// Whether a composite has a rule. The others must be opened first.
bool is_padded_whole(const ir::Op& composite, const Samples& samples);

/// Rewrites the first of the samples, so that no op sees its operands' padding.
std::vector<PaddedPort> apply_padding(ir::Function& function, const Samples& samples,
                                      const std::vector<VaryingSize>& sizes);

}  // namespace gradplan::passes

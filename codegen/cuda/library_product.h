#pragma once

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cuda {

struct ProductMatch {
  plan::LibraryProduct product;
  std::vector<BufferId> operands;  ///< a, b and c.
};

/// The stage as a batch of f32 matrix products that cuBLASLt can run, if it is one.
std::optional<ProductMatch> match_library_product(Program& program, const Stage& stage);

}  // namespace gradplan::codegen::cuda

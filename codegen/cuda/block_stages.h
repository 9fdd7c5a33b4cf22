#pragma once

#include <map>

#include "codegen/cuda/block_product.h"
#include "codegen/cuda/library_call.h"

namespace gradplan::codegen::cuda {

/// How else a heavy contraction could be done.
struct OtherWays {
  std::optional<LibraryOffer> library;
  std::vector<Tiling> tilings;  ///< The most promising first.
};
/// By the buffer that the contraction stores.
using WaysByResult = std::map<BufferId, OtherWays>;

/// Decides how each contraction and each part of attention is done: by the library, by a block's warps, or as
/// a plain reduction; whole or in parts. Those with a block shape then store into buffers of their own, which
/// must become scratch, and glued stages copy those to the results.
WaysByResult prepare_block_stages(Program& program, std::vector<Stage>& stages, const Machine& machine);

/// Makes scratch of the buffers that the kernel's first stage stores into. Needs the tile sizes.
void keep_results_in_scratch(Program& program, Kernel& kernel);

}  // namespace gradplan::codegen::cuda

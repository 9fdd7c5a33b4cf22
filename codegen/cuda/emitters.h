#pragma once

#include "codegen/cuda/threads.h"

/// The code for each kind of stage. All the threads of the block run it.
namespace gradplan::codegen::cuda {

/// A map, a reduction, or a scatter with runs.
void emit_points(TileContext& context, const Block& block, const Stage& stage, const ir::Ints& extents);

/// A sort, or a scatter whose results have their initial values. Each result is only ever written by one
/// thread, so nothing is atomic.
void emit_scatter_or_sort(TileContext& context, const Block& block, const Stage& stage,
                          const ir::Ints& extents);

/// These two take the ragged edges of their block shape themselves.
void emit_product(TileContext& context, const Block& block, const Stage& stage);
void emit_attention(TileContext& context, const Block& block, const Stage& stage);

}  // namespace gradplan::codegen::cuda

#pragma once

#include "codegen/emit/tile_emitter.h"

namespace gradplan::codegen::cuda {

/// A sort, or a scatter whose results have their initial values, in a block of `threads`. Each result is
/// only ever written by one thread, so nothing is atomic.
void emit_walk(TileContext& context, const Stage& stage, const ir::Ints& extents, int64_t threads);

}  // namespace gradplan::codegen::cuda

#pragma once

#include "codegen/kernel/loops.h"
#include "codegen/llvm/point_emitter.h"

/// A stage's loops as code. One whose last tile is short finds its end at run time, so that its body is
/// emitted once for all tiles.
namespace gradplan::codegen::cpu {

using BlockBody = std::function<void(Position start, int64_t size)>;

/// Covers a loop with blocks of `block` positions, and then one shorter block if some are left.
void for_blocks(TileContext& context, const Loop& loop, int64_t block, const BlockBody& body);

/// Nests `loops`, outermost first, and calls `body` with `point` set to each of their positions.
void for_points(TileContext& context, std::span<const Loop> loops, Point& point,
                const std::function<void()>& body);

}  // namespace gradplan::codegen::cpu

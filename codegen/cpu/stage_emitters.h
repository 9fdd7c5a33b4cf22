#pragma once

#include "codegen/cpu/machine.h"
#include "codegen/kernel/loops.h"
#include "codegen/llvm/point_emitter.h"

/// The CPU's code for a stage that covers `extents` positions of each axis.
namespace gradplan::codegen::cpu {

/// A contraction with a register tile and packed operands.
void emit_contraction(TileContext& context, const Stage& stage, const ir::Ints& extents,
                      const Machine& machine);

/// A light map that reads along one axis and writes along another, as transposes of blocks of registers.
/// Returns false, and emits nothing, for any other stage.
bool emit_transposing(TileContext& context, const Stage& stage, const ir::Ints& extents,
                      const Machine& machine);

/// Any map or reduction, in vectors along the axis that makes it cheapest.
void emit_vectorized(TileContext& context, const Stage& stage, const ir::Ints& extents,
                     const Machine& machine);

/// A scatter or a sort. Terms are tested, and rows updated, a vector at a time.
void emit_scatter_or_sort(TileContext& context, const Stage& stage, const ir::Ints& extents,
                          const Machine& machine);

/// Covers `extent` positions with a loop over blocks of `block`, and then one shorter block if some are left.
void for_blocks(TileContext& context, int64_t extent, int64_t block,
                const std::function<void(Position, int64_t size)>& body);

/// Nests `loops`, outermost first, and calls `body` with `point` set to each of their positions.
void for_points(TileContext& context, std::span<const Loop> loops, Point& point,
                const std::function<void()>& body);

}  // namespace gradplan::codegen::cpu

#pragma once

#include "codegen/cuda/threads.h"

namespace gradplan::codegen::cuda {

/// A matrix in shared memory, of `outer` rows or columns of a product by `terms`. Both are powers of two,
/// but for the lines of a window. Positions in it have i32 counters.
struct SharedTile {
  DType dtype = DType::f32;
  int64_t outer = 0;
  int64_t terms = 0;
  bool is_along_terms = true;  ///< The terms are contiguous, rather than the outer positions.
  /// The 16-byte pieces of each line are permuted, so that eight lines have the same piece in different
  /// banks.
  bool is_swizzled = true;
  llvm::Value* start = nullptr;
  int64_t gap_bytes = 0;  ///< After each line, in the place of a swizzle.
  /// A part of a window has its lines in runs with others between them.
  struct Run {
    int64_t count = 1;
    int64_t lines_apart = 1;
  };
  std::vector<Run> runs;  ///< From the innermost. None if the lines follow each other.

  int64_t line_bytes() const { return (is_along_terms ? terms : outer) * byte_size(dtype) + gap_bytes; }
  int64_t bytes() const { return (is_along_terms ? outer : terms) * line_bytes(); }
  /// The same memory, with the two axes in each other's role.
  SharedTile transposed() const { return {dtype, terms, outer, !is_along_terms, is_swizzled, start}; }
  /// The tile that lies an i32 count of `bytes` further on.
  SharedTile after(llvm::IRBuilderBase& builder, llvm::Value* count, int64_t bytes) const;
  llvm::Value* address(llvm::IRBuilderBase& builder, const Position& outer_position,
                       const Position& term) const;
};

/// What a tile holds: `load` over the stage's block shape along these axes, each list flattened from the
/// outermost.
struct TileSource {
  const Expr* load = nullptr;
  ir::Ints outer_axes;
  ir::Ints term_axes;
  ir::Ints shape;  ///< For a window, what it covers in the place of the block shape.
};

/// Whether the source's terms lie closer together in memory than its outer positions.
bool lies_along_terms(Program& program, const TileSource& source);

/// Starts to fill a tile, with zeros outside the block shape, the axes and the load's guard. The steps of
/// `corner` say where the block shape is on the axes that are not on the grid.
void start_copy(TileContext& context, const Block& block, const Stage& stage, const TileSource& source,
                const SharedTile& tile, const Point& corner);

/// Makes a group of the copies that this thread has started since the last.
void end_copies(llvm::IRBuilderBase& builder);
/// Waits until at most `groups` of the block's groups are unfinished, and for all of its threads.
void await_copies(llvm::IRBuilderBase& builder, int64_t groups);

}  // namespace gradplan::codegen::cuda

#pragma once

#include "codegen/kernel/kernel.h"

/// A convolution reads each position of its image once for every tap. A block can copy the positions around
/// its own just once, as a *window*, and read every tap from that.
namespace gradplan::codegen::cuda {

/// The slides along which `load` could be read from a window, from the outermost. `own` and `terms` are the
/// contraction's axes that it follows, in the same order.
std::vector<BlockProduct::Slide> find_slides(Program& program, const Stage& contraction, const Expr* load,
                                             const ir::Ints& own, const ir::Ints& terms);

/// How many positions the taps reach beyond those of the block.
inline int64_t overhang(const BlockProduct::Slide& slide) { return (slide.taps - 1) * std::abs(slide.step); }

/// The positions of each axis in the window of a block of this shape.
ir::Ints window_shape(const BlockProduct& product, ir::Ints block_shape);
/// A window has a line of terms for each position.
int64_t window_lines(const BlockProduct& product, const ir::Ints& block_shape);

/// The shared memory for the tiles of both factors in one step.
int64_t step_bytes(const BlockProduct& product, const ir::Ints& block_shape, DType operands);

}  // namespace gradplan::codegen::cuda

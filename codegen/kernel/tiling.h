#pragma once

#include "codegen/kernel/kernel.h"
#include "passes/target_traits.h"

namespace gradplan::codegen {

/// An axis as the leading digit of a buffer's dimension: the index there is scale * axis + (0 to scale - 1).
/// Accesses with the same digit for a grid axis stay within their own tile's part of the buffer.
struct Digit {
  int64_t dimension;
  int64_t scale;
  bool operator==(const Digit&) const = default;
};
std::optional<Digit> leading_digit(const Indices& indices, int64_t axis);

/// A kernel of one stage, whose grid is all of its parallel axes, in the memory order of what it writes. A
/// partial stage's has every axis.
Kernel kernel_of(Program& program, Stage stage);

/// The smallest tile worth having on each grid axis: whole vectors and cache lines where memory is contiguous
/// along it, whole register tiles, and otherwise one position.
ir::Ints tile_granules(Program& program, const Kernel& kernel, const passes::TargetTraits& traits);

/// The bytes that the stages of one tile pass to each other, if it covers `tile` positions of each grid axis.
int64_t passed_bytes(const Program& program, const Kernel& kernel, const ir::Ints& tile);

/// Cuts the grid from its outermost axis, until there are `tiles` tiles and each passes no more than the
/// target's limit. Axes whose cuts add rows of partial results wait for the others.
void choose_tiles(Program& program, Kernel& kernel, int64_t tiles, const passes::TargetTraits& traits);

/// The buffers that only one kernel touches, among those in the arena.
std::vector<bool> find_private_buffers(const Program& program);

/// Shrinks the kernel's private buffers to one tile and makes them scratch, as long as they fit in
/// `max_bytes`. Needs the tile sizes.
void move_to_scratch(Program& program, Kernel& kernel, const std::vector<bool>& is_private,
                     int64_t max_bytes);

}  // namespace gradplan::codegen

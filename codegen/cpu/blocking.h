#pragma once

#include "codegen/cpu/machine.h"
#include "codegen/kernel/kernel.h"

namespace gradplan::codegen::cpu {

/// How a contraction is cut, for each of its axes.
struct Blocking {
  ir::Ints tile;    ///< The positions in a tile. Less than the extent on at most one reduced axis.
  ir::Ints step;    ///< The positions in one step of the counted loop. Equal to `tile` on parallel axes.
  ir::Ints planes;  ///< Axes of a batch that every tile has whole, and packs one position at a time.
};

/// Blocks the kernel's first stage, a contraction with a register tile, so that a step's operands and the
/// tile's results stay in L2, there are tiles enough to run in parallel, and the least data moves. The order
/// of its sums depends on shapes and the arch alone.
Blocking choose_blocking(Program& program, const Kernel& kernel, const Machine& machine);

/// The most tiles among which the kernel is worth dividing, however many threads there are.
int64_t useful_tiles(const Kernel& kernel, const Machine& machine);

/// Whether a stage has a reduction whose order may follow the sizes of the tiles.
bool has_sums_in_vectors(const Kernel& kernel);

/// The reduced axes, from the largest stride in the broadcast operand to the smallest.
ir::Ints reduction_order(Program& program, const Stage& stage);

/// The smallest box of a buffer that holds what `load` reads over `extents` positions of each axis.
Shape box_of(const Expr* load, const ir::Ints& extents);
/// Whether the load has such a box, and no large stride or dilation leaves most of it unread.
bool has_compact_box(const Expr* load, const ir::Ints& extents);

/// How far apart an operand's elements lie from one term to the next.
int64_t pitch_bytes(Program& program, const Stage& stage, const Expr* load);
/// Rows that are further apart than this fall into too few cache sets, and defeat the prefetcher.
constexpr int64_t kMaxPitchBytes = 512;

}  // namespace gradplan::codegen::cpu

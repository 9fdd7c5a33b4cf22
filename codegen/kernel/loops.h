#pragma once

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen {

/// A loop of a stage within one tile. It counts along `axis`, and runs on through any outer axes that follow
/// on from it in every access.
struct Loop {
  int64_t axis = kNone;
  int64_t extent = 1;
  bool reduced = false;
  /// If set, the last step of this grid axis is short, and the loop then has `last_extent` positions.
  int64_t ragged_grid_axis = kNone;
  int64_t last_extent = 0;
};

/// The loops that cover `extents` positions of each of the stage's axes, from the largest steps in memory to
/// the smallest. Axes with one position get none. Those in `apart` are not joined with any other.
std::vector<Loop> stage_loops(Program& program, const Stage& stage, const ir::Ints& extents,
                              const ir::Ints& apart = {});

/// The same for every step of every tile, the short ones too.
std::vector<Loop> step_loops(Program& program, const Kernel& kernel, const Stage& stage,
                             const ir::Ints& apart = {});
/// The one of those along `axis` alone, or a loop of one position for kNone.
Loop step_loop(const Kernel& kernel, const Stage& stage, int64_t axis);

/// The positions of each axis in a full step of a tile.
ir::Ints step_extents(const Kernel& kernel, const Stage& stage);

/// How much `index` grows with each step along an axis, or nothing if that is not constant.
std::optional<int64_t> stride_along(const Index& index, int64_t axis);

/// How many neighbouring elements an address reaches with no gap, over `extents` positions of each axis.
int64_t contiguous_run(const Index& address, const ir::Ints& extents);

/// stride_along() within one vector, for a loop that takes `lanes` positions at a time from its tile's
/// origin. Panels of whole vectors are then contiguous.
std::optional<int64_t> lane_stride(const Kernel& kernel, const Stage& stage, const Index& index, int64_t axis,
                                   int64_t lanes);

}  // namespace gradplan::codegen

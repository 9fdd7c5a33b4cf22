#pragma once

#include "codegen/kernel/kernel.h"

namespace gradplan::codegen {

/// A temporary that holds a state's next value.
struct Update {
  BufferId next;
  BufferId state;
};

/// Gets each update into its state, and reorders `stages` so that every reader of the old value comes first.
/// The stage that computes the update writes the state itself, unless one of those readers needs its result
/// or it reads the old value at other points; then the temporary stays as a shadow, and a later stage copies
/// it. Before this, no stage writes the state, and each update has one writer, which is in no loop.
void update_in_place(Program& program, std::vector<Stage>& stages, const std::vector<Update>& updates);

/// Where the element `at` of a row or a chunk lies in the whole.
Indices place_in_whole(const TensorType& whole, const TensorType& part, Indices at, const Index& trip,
                       int64_t axis);

/// A stage that copies a whole buffer. If one of the two is larger, it copies that one's row or chunk for
/// `trip`, along `axis`.
Stage copy_stage(Program& program, BufferId from, BufferId to, const Index& trip = {}, int64_t axis = 0);
/// Between the device and the host.
Stage host_copy_stage(Program& program, BufferId from, BufferId to, plan::Copy copy, const Location& origin);

}  // namespace gradplan::codegen

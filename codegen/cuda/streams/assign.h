#pragma once

#include "codegen/cuda/streams/tasks.h"

namespace gradplan::codegen {

struct Assignment {
  int64_t stream = 0;
  std::vector<int64_t> waits;  ///< Tasks on other streams.
};

/// Spreads tasks over at most `streams` streams, each of which keeps their listed order. The critical path
/// gets stream 0, and collectives have the last stream to themselves if there is more than one. Copies from
/// the host and copies to it take one more each, while that leaves a stream for kernels. `wait_time` is what
/// it costs to follow a task on another stream.
///
/// Every task then starts after those that it must follow, and no wait is redundant.
std::vector<Assignment> assign_streams(std::span<const Task> tasks, int64_t streams, double wait_time);

}  // namespace gradplan::codegen

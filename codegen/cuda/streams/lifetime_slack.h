#pragma once

#include "codegen/cuda/streams/tasks.h"
#include "passes/memory/packing.h"

/// A tight packing hands a buffer's bytes to the very next launch, which must then wait for it. Longer
/// lifetimes keep that from undoing the overlap that streams are for.
namespace gradplan::codegen {

/// The tasks from `begin` up to `end`.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;
};

/// For each task: itself, and the part of the critical path that it should run beside.
std::vector<Span> overlap_spans(std::span<const Task> tasks);

/// Stretches each lifetime toward the one wanted, as far as that leaves at most `max_live_bytes` alive. Small
/// buffers go first: they cost the least, and their launches are the ones that leave a GPU idle.
std::vector<passes::Lifetime> stretch(std::vector<passes::Lifetime> lifetimes, std::span<const Span> wanted,
                                      int64_t max_live_bytes);

}  // namespace gradplan::codegen

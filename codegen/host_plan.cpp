#include "codegen/host_plan.h"

#include <algorithm>

namespace gradplan::codegen {
namespace {

// A copy to the host overlaps this many kernels, unless this many later copies begin first.
constexpr int64_t kKernelsBeside = 4;
constexpr int64_t kCopiesBeside = 4;

int64_t last_launch_beside(const plan::Variant& variant, int64_t copy) {
  int64_t last = copy;
  for (int64_t kernels = 0, copies = 0;
       kernels < kKernelsBeside && copies < kCopiesBeside && last + 1 < std::ssize(variant.launches);) {
    const plan::Copy* later = variant.launches[++last].copy();
    kernels += later == nullptr ? 1 : 0;
    copies += later != nullptr && later->is_to_host ? 1 : 0;
  }
  // What lives into a loop would take room from all that the loop holds.
  const auto loop = std::ranges::upper_bound(variant.loops, copy, {}, &plan::Loop::first);
  return loop != variant.loops.end() ? std::min(last, loop->first - 1) : last;
}

}  // namespace

void complete_copies(plan::Variant& variant, int64_t alignment) {
  int64_t end = 0;
  for (plan::Buffer& buffer : variant.buffers) {
    if (buffer.space != plan::Space::host) continue;
    buffer.offset = round_up(end, alignment);
    end = buffer.offset + buffer.bytes;
  }
  for (int64_t index = 0; index < std::ssize(variant.launches); ++index) {
    const plan::Launch& launch = variant.launches[index];
    if (launch.copy() == nullptr || !launch.copy()->is_to_host) continue;
    plan::Buffer& source = variant.buffers[launch.arguments[0].buffer];
    source.last = std::max(source.last, last_launch_beside(variant, index));
  }
}

int64_t host_arena_bytes(const plan::Variant& variant) {
  int64_t end = 0;
  for (const plan::Buffer& buffer : variant.buffers) {
    if (buffer.space == plan::Space::host) end = std::max(end, buffer.offset + buffer.bytes);
  }
  return end;
}

}  // namespace gradplan::codegen

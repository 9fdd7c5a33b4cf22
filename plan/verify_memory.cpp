#include <algorithm>
#include <map>

#include "plan/verify.h"

namespace gradplan::plan {
namespace {

/// When an arena buffer's bytes must be its own. This is worked out afresh: its declared life is not trusted.
struct LiveRange {
  const Buffer* buffer = nullptr;
  int64_t first_use = 0;  ///< A write, as verify_values() has proved.
  int64_t last_use = 0;
  int64_t begin = 0;  ///< The range includes the launches `begin` and `end`.
  int64_t end = 0;
};

std::vector<LiveRange> find_live_ranges(const Variant& variant) {
  std::vector<LiveRange> live_ranges(variant.buffers.size());
  for (int64_t launch = 0; launch < std::ssize(variant.launches); ++launch) {
    for (const Argument& argument : variant.launches[launch].arguments) {
      LiveRange& range = live_ranges[argument.buffer];
      if (range.buffer == nullptr) range = {&variant.buffers[argument.buffer], launch};
      range.last_use = launch;
    }
  }
  std::erase_if(live_ranges, [](const LiveRange& range) {
    return range.buffer == nullptr || range.buffer->space != Space::arena;
  });
  // What enters a loop is needed by every trip, and what leaves one may hold a part from every trip.
  const LoopNest nest(variant);
  for (LiveRange& range : live_ranges) {
    const Loop* left = nest.between(range.first_use, range.last_use);
    const Loop* entered = nest.between(range.last_use, range.first_use);
    range.begin = left != nullptr ? left->first : range.first_use;
    range.end = entered != nullptr ? entered->end - 1 : range.last_use;
  }
  return live_ranges;
}

[[noreturn]] void report_overlap(const Variant& variant, const LiveRange& a, const LiveRange& b) {
  const bool b_intrudes = a.begin <= b.first_use && b.first_use <= a.end;
  const LiveRange& intruder = b_intrudes ? b : a;
  const LiveRange& victim = b_intrudes ? a : b;
  const bool in_order = victim.first_use <= intruder.first_use && intruder.first_use <= victim.last_use;
  user_error("{} writes {} over {} at arena byte {}, which {} still needs{}",
             launch_name(variant, intruder.first_use), buffer_name(*intruder.buffer),
             buffer_name(*victim.buffer), std::max(a.buffer->offset, b.buffer->offset),
             launch_name(variant, victim.last_use), in_order ? "" : " after another trip of a loop");
}

}  // namespace

void verify_memory(const Variant& variant) {
  std::vector<LiveRange> live_ranges = find_live_ranges(variant);
  std::ranges::stable_sort(live_ranges, {}, &LiveRange::begin);
  // Keyed by where their bytes end. A dead range stays here until another takes its bytes.
  std::map<int64_t, const LiveRange*> occupants;
  for (const LiveRange& range : live_ranges) {
    const int64_t top = range.buffer->offset + range.buffer->bytes;
    for (auto other = occupants.upper_bound(range.buffer->offset);
         other != occupants.end() && other->second->buffer->offset < top; other = occupants.erase(other)) {
      if (other->second->end >= range.begin) report_overlap(variant, *other->second, range);
    }
    occupants[top] = &range;
  }
}

}  // namespace gradplan::plan

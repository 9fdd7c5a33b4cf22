#include "simulator/memory/fence_order.h"

#include <algorithm>

namespace gradplan::simulator {

void FenceOrder::Events::add(const Accessor& accessor) {
  if (!threads_[accessor.thread]) times_.emplace_back(accessor.now, accessor.thread);
  threads_[accessor.thread] = true;
}

bool FenceOrder::Events::any_precedes(const Accessor& accessor) const {
  return threads_[accessor.thread] || std::ranges::any_of(times_, [&](const auto& event) {
           return accessor.follows(event.first, event.second);
         });
}

void FenceOrder::start_block() {
  fences_.clear();
  observed_.clear();
}

void FenceOrder::release(const Accessor& warp, LaneMask lanes) {
  fences_.push_back({warp, lanes, warp.partial->warps});
}

void FenceOrder::acquire(const Accessor& warp, LaneMask lanes) {
  for (auto& entry : observed_) {
    Observed& observed = entry.second;
    for_each_lane(lanes, [&](int lane) {
      if (observed.atomics.any_precedes(warp.in_lane(lane))) observed.fences.add(warp.in_lane(lane));
    });
  }
}

void FenceOrder::note_atomic(Word word, const Accessor& accessor, bool observes) {
  if (observes) observed_[word].atomics.add(accessor);
  for (const Fence& fence : fences_) {
    const Epoch time = fence.warp.now;
    const LaneMask before =
        fence.lanes & lanes_where([&](int lane) { return accessor.follows(time, fence.warp.thread + lane); });
    if (before == 0) continue;
    Released& released = released_[word][accessor.block_start];
    released.block = std::max(released.block, fence.warp.last_barrier);
    std::ranges::transform(released.warps, fence.warps, released.warps.begin(), std::ranges::max);
    if (before == kAllLanes) {
      Epoch& own = released.warps[fence.warp.thread / kWarpSize];
      own = std::max(own, time);
      continue;
    }
    for_each_lane(before, [&](int lane) {
      Epoch& own = released.threads[fence.warp.thread + lane];
      own = std::max(own, time);
    });
  }
}

bool FenceOrder::orders(Epoch epoch, uint32_t thread, const Accessor& accessor) const {
  if (epoch >= accessor.block_start) return false;
  return std::ranges::any_of(observed_, [&](const auto& entry) {
    const auto blocks = released_.find(entry.first);
    if (blocks == released_.end() || !entry.second.fences.any_precedes(accessor)) return false;
    const auto after = blocks->second.upper_bound(epoch);
    if (after == blocks->second.begin()) return false;
    const Released& released = std::prev(after)->second;
    if (epoch < released.block || epoch < released.warps[thread / kWarpSize]) return true;
    const auto own = released.threads.find(thread);
    return own != released.threads.end() && epoch < own->second;
  });
}

bool FenceOrder::has_observed(Word word, const Accessor& accessor) const {
  const auto found = observed_.find(word);
  return found != observed_.end() && found->second.atomics.any_precedes(accessor);
}

}  // namespace gradplan::simulator

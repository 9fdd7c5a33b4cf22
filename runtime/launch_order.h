#pragma once

#include "plan/plan.h"

namespace gradplan::runtime {

/// Calls `launch` with the index of each launch from `first` up to `end`, as often as its loops run. No loop
/// may cross either bound. `next_loop` is the first loop that can lie within them. `between_trips` gets the
/// loop.
template <class Launch, class BetweenTrips = void (*)(const plan::Loop&)>
void for_each_launch(
    const plan::Variant& variant, int64_t first, int64_t end, const Launch& launch, size_t next_loop = 0,
    const BetweenTrips& between_trips = [](const plan::Loop&) {}) {
  const std::vector<plan::Loop>& loops = variant.loops;
  for (int64_t index = first; index < end;) {
    while (next_loop < loops.size() && loops[next_loop].first < index) ++next_loop;
    if (next_loop == loops.size() || loops[next_loop].first > index) {
      launch(index++);
      continue;
    }
    const plan::Loop& loop = loops[next_loop];
    for (int64_t trip = 0; trip < loop.trips; ++trip) {
      if (trip > 0) between_trips(loop);
      for_each_launch(variant, loop.first, loop.end, launch, next_loop + 1, between_trips);
    }
    index = loop.end;
  }
}

}  // namespace gradplan::runtime

#include "passes/memory/packing_problem.h"

#include <algorithm>
#include <tuple>

namespace gradplan::passes {

PackingProblem::PackingProblem(std::vector<Lifetime> lifetimes) : buffers(std::move(lifetimes)) {
  std::vector<std::tuple<int64_t, bool, size_t>> events;  // At equal times, deaths sort before births.
  for (size_t index = 0; index < buffers.size(); ++index) {
    events.emplace_back(buffers[index].begin, true, index);
    events.emplace_back(buffers[index].end, false, index);
  }
  std::ranges::sort(events);
  int64_t alive = 0;
  bool is_growing = false;
  for (const auto& [time, is_birth, index] : events) {
    if (is_growing && !is_birth) live.push_back(alive);
    is_growing = is_birth;
    Lifetime& buffer = buffers[index];
    (is_birth ? buffer.begin : buffer.end) = std::ssize(live);
    alive += is_birth ? buffer.bytes : -buffer.bytes;
    floor = std::max(floor, alive);
  }
}

}  // namespace gradplan::passes

#include "codegen/cuda/streams/tasks.h"

#include <algorithm>

namespace gradplan::codegen {

Timing::Timing(std::span<const Task> tasks) : earliest(tasks.size()) {
  constexpr int64_t kNoTask = -1;
  std::vector<int64_t> held_up_by(tasks.size(), kNoTask);
  int64_t last = kNoTask;
  for (int64_t task = 0; task < std::ssize(tasks); ++task) {
    for (const int64_t before : tasks[task].after) {
      const double end = earliest[before] + tasks[before].time;
      if (end < earliest[task]) continue;
      earliest[task] = end;
      held_up_by[task] = before;
    }
    if (earliest[task] + tasks[task].time < total) continue;
    total = earliest[task] + tasks[task].time;
    last = task;
  }
  for (int64_t task = last; task != kNoTask; task = held_up_by[task]) critical_path.push_back(task);
  std::ranges::reverse(critical_path);

  for (const Task& task : tasks) latest.push_back(total - task.time);
  for (size_t task = tasks.size(); task-- > 0;) {
    for (const int64_t before : tasks[task].after)
      latest[before] = std::min(latest[before], latest[task] - tasks[before].time);
  }
}

}  // namespace gradplan::codegen

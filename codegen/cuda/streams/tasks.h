#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace gradplan::codegen {

/// A launch, as far as streams care. Tasks are listed in an order that is right if they run one by one.
struct Task {
  double time = 0;
  std::vector<int64_t> after;  ///< Earlier tasks that must end before it starts.
  bool is_collective = false;
  bool copies_in = false;  ///< From the host.
  bool copies_out = false;
};

/// When each task could start if there were streams for all.
struct Timing {
  explicit Timing(std::span<const Task> tasks);

  std::vector<double> earliest;
  std::vector<double> latest;          ///< Without making the whole any longer.
  std::vector<int64_t> critical_path;  ///< A longest chain of tasks, in order.
  double total = 0;
};

}  // namespace gradplan::codegen

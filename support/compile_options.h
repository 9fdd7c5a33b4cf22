#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "support/precision.h"

namespace gradplan {

/// All that a compilation is told besides its program. driver/options.cpp reads them from text and JSON.
struct CompileOptions {
  std::string target;  ///< Empty means the one that has `arch`, or else the CPU.
  std::string arch;    ///< Empty means the target's default.
  int64_t max_threads = 1;
  std::optional<int64_t> memory_budget;  ///< Bounds plan::peak_bytes().
  std::optional<int64_t> host_budget;    ///< Bounds plan::host_bytes().
  int64_t replicas = 1;
  // Where these two are unset, the memory budget decides.
  std::optional<bool> shard_optimizer;
  std::optional<bool> shard_parameters;
  bool check_finite = false;
  bool trace_nan = false;
  int64_t streams = 4;
  Precisions precision;
  /// For state that is not row-major: its axes in memory, from the outermost to the innermost.
  std::map<std::string, std::vector<int64_t>> state_layouts;
  /// State that is to be sharded, or on the host, whatever the budget.
  std::set<std::string> sharded_state;
  std::set<std::string> host_state;
  /// Other values for the target's cost traits, by name. With them, small tests reach the rewrites and the
  /// kernels that only large programs would get.
  std::map<std::string, double> costs;
};

}  // namespace gradplan

#pragma once

#include <cstdint>
#include <set>
#include <vector>

namespace gradplan::codegen {

/// What must run before what. Nodes count from 0, and the graph has no cycle.
class Dependencies {
 public:
  int64_t add_node();
  /// Does nothing if the two are one node.
  void add_edge(int64_t before, int64_t after);
  /// Whether a path from `from` ends at another node that is in `targets`.
  bool reaches_any(int64_t from, const std::set<int64_t>& targets) const;
  /// Every node, each after those that it depends on, and otherwise as close to their own order as can be.
  std::vector<int64_t> order() const;

 private:
  std::vector<std::set<int64_t>> successors_;
};

}  // namespace gradplan::codegen

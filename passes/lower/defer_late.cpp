#include "passes/lower/defer_late.h"

#include <algorithm>

#include "ir/pauses.h"
#include "ir/tables.h"

namespace gradplan::passes {

using namespace ir;

void defer_late(Function& function) {
  verify_pauses(function.body);
  if (count_pauses(function.body) == 0) return;
  IdTable<int64_t> stretches(function);
  int64_t passed = 0;
  for (const auto& op : function.body) {
    int64_t stretch = std::max(passed, arrival_of(*op));
    for_each_use(*op, [&](Value use) { stretch = std::max(stretch, stretches[use.op()]); });
    stretches[*op] = stretch;
    if (op->is(kPause)) ++passed;
  }
  std::ranges::stable_sort(function.body, {}, [&](const auto& op) { return stretches[*op]; });
}

}  // namespace gradplan::passes

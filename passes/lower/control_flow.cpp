#include "passes/lower/control_flow.h"

#include <algorithm>

#include "ir/conditions.h"
#include "ir/regions.h"
#include "ir/rewriter.h"

namespace gradplan::passes {

using namespace ir;

Values flatten_cond(Builder& builder, const Op& cond) {
  const auto where = [](Value condition, Value if_true, const Operand& if_false) {
    return select(broadcast(condition, if_true.shape(), {}), if_true, if_false);
  };
  const auto branch = [&](const Block& region, Value taken) {
    return Rewriter(builder).rewrite_region(region, {}, [&](Rewriter&, const Op& old, Values operands) {
      if (!is_data_check(old)) return std::optional<Values>();
      operands[0] = where(taken, operands[0], 0.0);
      return std::optional(builder.add_like(old, operands));
    });
  };
  const Value condition = cond.operands[0];
  Values results = branch(cond.regions[0], condition);
  const Values others = branch(cond.regions[1], ~condition);
  for (size_t i = 0; i < results.size(); ++i) results[i] = where(condition, results[i], others[i]);
  return results;
}

std::optional<Values> hoist_checks(Builder& builder, const Op& scan) {
  if (!holds_check(scan)) return std::nullopt;
  user_check(scan.is(kScan), scan.location, "{}: cannot hold a check", scan.def->name);
  std::vector<const Op*> checks;
  const auto body = [&] {
    Values checked;
    Values yielded = Rewriter(builder).rewrite_region(
        scan.regions[0], {}, [&](Rewriter&, const Op& old, const Values& operands) {
          if (!is_data_check(old)) return std::optional<Values>();
          checks.push_back(&old);
          checked.insert(checked.end(), operands.begin(), operands.end());
          return std::optional(Values());
        });
    yielded.insert(yielded.end(), checked.begin(), checked.end());
    return yielded;
  };
  Values results = builder.add_with_regions(kScan, {body}, scan.operands, scan.attributes);
  auto stacks = results.begin() + std::ssize(scan.results);
  for (const Op* check : checks) {
    builder.location = check->location;
    builder.add_like(*check, {stacks, stacks + std::ssize(check->operands)});
    stacks += std::ssize(check->operands);
  }
  results.resize(scan.results.size());
  return results;
}

}  // namespace gradplan::passes

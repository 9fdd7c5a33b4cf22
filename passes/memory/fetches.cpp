#include "passes/memory/fetches.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "ir/collectives.h"
#include "ir/host_memory.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/replicas/shard.h"

namespace gradplan::passes {
namespace {

using namespace ir;

bool is_fetch(const Op& op) { return op.is(kFromHost) || op.is(kGatherShards); }

bool is_map(const Op& op) {
  return op.is(kFused) && std::ranges::none_of(op.regions[0], [](const auto& inner) {
           const OpKind kind = inner->def->kind;
           return kind == OpKind::reduction || kind == OpKind::contraction || kind == OpKind::composite;
         });
}

}  // namespace

void place_on_host(Module& module, const Settings& settings) {
  for (StateVariable& variable : module.state) {
    variable.is_on_host |= settings.options.host_state.contains(variable.name) && is_movable(variable);
    user_check(!variable.is_on_host || settings.traits.has_host_memory,
               "the state '{}' is on the host, which only a plan for a GPU has apart", variable.name);
  }
}

void copy_host_state(Module& module, const Settings& /*settings*/) {
  std::set<std::string> names;
  for (const StateVariable& variable : module.state) {
    if (variable.is_on_host) names.insert(variable.name);
  }
  if (names.empty()) return;
  const auto add_copy = [&](Rewriter& rewriter, const Op& old,
                            const Values& operands) -> std::optional<Values> {
    if ((!old.is(kRead) && !old.is(kWrite)) || !names.contains(old.attributes.text("state")))
      return std::nullopt;
    if (old.is(kWrite)) return rewriter.copy(old, {to_host(operands[0])});
    const Value on_host = rewriter.copy(old, {})[0];
    on_host->name = old.result()->name;
    return Values{from_host(on_host)};
  };
  for (const auto& function : module.functions) rewrite_in_place(*function, add_copy);
}

Fetches::Fetches(const Block& block) {
  if (std::ranges::none_of(block, [](const auto& op) { return is_fetch(*op); })) return;
  IdSet claimed;  // What is computed straight into a slot cannot be made twice.
  for (const auto& op : block) {
    if (op->results.empty()) for_each_use(*op, [&](Value use) { claimed.insert(use.op()); });
  }
  IdSet of_state;
  for (const auto& op : block) {
    if (op->is(kRead)) of_state.insert(*op);
    if ((!is_fetch(*op) && !is_map(*op)) || claimed.contains(*op)) continue;
    const Values uses = uses_of(*op);
    if (!std::ranges::all_of(uses, [&](Value use) { return of_state.contains(use.op()); })) continue;
    of_state.insert(*op);
    if (is_fetch(*op) || std::ranges::any_of(uses, [&](Value use) { return transient.contains(use.op()); }))
      transient.insert(*op);
  }
  for (const auto& op : std::views::reverse(block)) {
    if (is_fetch(*op) && of_state.contains(*op)) feeders.insert(*op);
    if (!feeders.contains(*op) || op->is(kRead)) continue;
    transient.insert(*op);
    for (const Value use : uses_of(*op)) feeders.insert(use.op());
  }
}

}  // namespace gradplan::passes

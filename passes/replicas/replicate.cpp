#include "passes/replicas/replicate.h"

#include <set>

#include "ir/collectives.h"
#include "ir/regions.h"
#include "ir/rewriter.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// The buffers that would drift apart: a function that trains computes them from one replica's data.
std::set<std::string> drifting_buffers(const Module& module, const std::vector<Op*>& ops) {
  std::set<std::string> names;
  if (std::ranges::none_of(ops, [](const Op* op) { return op->is(kParameterGradient); })) return names;
  for (const Op* op : ops) {
    if (op->is(kWrite)) names.insert(op->attributes.text("state"));
  }
  for (const StateVariable& variable : module.state) {
    if (variable.role != StateRole::buffer) names.erase(variable.name);
  }
  for (const Op* op : ops) {
    if (op->is(kUnshared) && op->operands[0].is(kRead))
      names.erase(op->operands[0].op().attributes.text("state"));
  }
  return names;
}

Values one_by_one(const Op& collective, const Values& operands, int64_t replicas) {
  const int64_t stated = collective.attributes.integer("replicas");
  user_check(stated == replicas, collective.location, "{} is for {} replicas: compile with --replicas {}",
             collective.def->name, stated, stated);
  Values results;
  for (const Value operand : operands) {
    results.push_back(replicas == 1 ? reshape(operand, collective.result(results.size()).shape())
                                    : operand.builder().add_like(collective, {operand})[0]);
  }
  return results;
}

void replicate(const Module& module, Function& function, int64_t replicas) {
  const std::vector<Op*> ops = all_ops(function.body);
  const auto is_affected = [](const Op* op) {
    return is_collective(*op) || op->is(kParameterGradient) || op->is(kUnshared);
  };
  if (std::ranges::none_of(ops, is_affected)) return;
  const std::set<std::string> drifting = drifting_buffers(module, ops);
  rewrite_in_place(function,
                   [&](Rewriter& rewriter, const Op& old, const Values& operands) -> std::optional<Values> {
                     if (is_collective(old)) return one_by_one(old, operands, replicas);
                     if (old.is(kUnshared) || (old.is(kParameterGradient) && replicas == 1)) return operands;
                     if (old.is(kParameterGradient))
                       return Values{carrying(old.result()->name, mean_over_replicas(operands[0], replicas))};
                     if (replicas == 1 || !old.is(kRead) || !drifting.contains(old.attributes.text("state")))
                       return std::nullopt;
                     const Value own = rewriter.copy(old, {})[0];
                     own->name = old.result()->name;
                     return Values{carrying(old.attributes.text("state"), from_replica(own, replicas, 0))};
                   });
}

}  // namespace

void replicate(Module& module, const Settings& settings) {
  for (const StateVariable& variable : module.state) {
    user_check(!variable.is_sharded() ||
                   variable.type.elements() ==
                       ceil_div(element_count(variable.whole_shape), settings.options.replicas),
               "the state '{}' is not sharded for --replicas {}", variable.name, settings.options.replicas);
  }
  for (const auto& function : module.functions) replicate(module, *function, settings.options.replicas);
}

}  // namespace gradplan::passes

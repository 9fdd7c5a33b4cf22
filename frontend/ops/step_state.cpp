#include "frontend/ops/step_state.h"

#include <utility>

#include "ir/ops.h"

namespace gradplan::ops {
namespace {

/// Moves the `read` ops within the regions of `op` to the end of `outer`.
void hoist_reads(ir::Op& op, ir::Block& outer) {
  for (ir::Block& region : op.regions) {
    for (auto& inner : region) {
      hoist_reads(*inner, outer);
      if (inner->is(ir::kRead)) outer.push_back(std::move(inner));
    }
    std::erase(region, nullptr);
  }
}

}  // namespace

const StateVariable* StepState::find(const std::string& name) {
  for (; indexed_ < module_.state.size(); ++indexed_)
    positions_.emplace(module_.state[indexed_].name, indexed_);
  const auto found = positions_.find(name);
  return found != positions_.end() ? &module_.state[found->second] : nullptr;
}

ir::Value StepState::declare(const StateVariable& variable) {
  const StateVariable* existing = find(variable.name);
  if (existing == nullptr) {
    module_.state.push_back(variable);
  } else {
    user_check(existing->type == variable.type && existing->role == variable.role, builder_.location,
               "the name '{}' is needed for {} state, but the model has a {} of that name", variable.name,
               to_string(variable.role), to_string(existing->role));
  }
  return latest(variable.name);
}

void StepState::assign(const std::string& name, ir::Value value) {
  Slot& assigned = slot(name);
  user_check(value.type() == assigned.initial.type(), builder_.location,
             "'{}' is {}, so it cannot be set to {}", name, to_string(assigned.initial.type()),
             to_string(value.type()));
  if (value->name.empty()) value->name = name + ".new";
  assigned.latest = value;
  assigned.assigned_at = builder_.location;
  assigned.assignment = ++assignments_;
}

std::vector<std::string> StepState::assigned_since(size_t count) const {
  std::vector<std::string> names;
  for (const auto& [name, each] : slots_) {
    if (each.assignment > count) names.push_back(name);
  }
  return names;
}

void StepState::count_calls(const std::string& name) {
  Slot& counter = slot(name);
  counter.counts_calls = true;
  counter.assigned_at = builder_.location;
}

void StepState::commit() {
  if (slots_.empty()) return;
  ir::Block& body = slots_.begin()->second.initial.op().function->body;
  for (auto& op : std::exchange(body, {})) {
    hoist_reads(*op, body);
    body.push_back(std::move(op));
  }
  for (const StateVariable& variable : module_.state) {
    const auto found = slots_.find(variable.name);
    if (found == slots_.end()) continue;
    const Slot& used = found->second;
    builder_.location = used.assigned_at;
    if (used.counts_calls) assign(variable.name, used.latest + 1.0);
    if (used.latest != used.initial) ir::write(variable.name, used.latest);
  }
}

StepState::Slot& StepState::slot(const std::string& name) {
  if (const auto found = slots_.find(name); found != slots_.end()) return found->second;
  const StateVariable* variable = find(name);
  internal_check(variable != nullptr, "the state '{}' was not declared", name);
  const ir::Value value = ir::read(builder_, *variable);
  return slots_[name] = {value, value, {}};
}

}  // namespace gradplan::ops

#include "frontend/ops/step_state.h"

#include "ir/ops.h"

namespace gradplan::ops {

ir::Value StepState::declare(const StateVariable& variable) {
  const StateVariable* existing = module_.find_state(variable.name);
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
}

void StepState::commit() {
  for (const StateVariable& variable : module_.state) {
    const auto found = slots_.find(variable.name);
    if (found == slots_.end() || found->second.latest == found->second.initial) continue;
    builder_.location = found->second.assigned_at;
    ir::write(variable.name, found->second.latest);
  }
}

StepState::Slot& StepState::slot(const std::string& name) {
  if (const auto found = slots_.find(name); found != slots_.end()) return found->second;
  const StateVariable* variable = module_.find_state(name);
  internal_check(variable != nullptr, "the state '{}' was not declared", name);
  const ir::Value value = ir::read(builder_, *variable);
  return slots_[name] = {value, value, {}};
}

}  // namespace gradplan::ops

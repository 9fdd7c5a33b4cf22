#include "ir/ir.h"

#include <numeric>

namespace gradplan::ir {

Builder& Value::builder() const {
  const Function& function = *op().function;
  internal_check(function.builder != nullptr, "no builder is open on @{}", function.name);
  return *function.builder;
}

Values Op::all_results() const {
  Values values;
  values.reserve(results.size());
  for (Result& each : results) values.emplace_back(&each);
  return values;
}

void assign_ids(Op& op) {
  uint32_t& next = op.function->ids;
  op.id = next;
  for (Result& result : op.results) result.id = next++;
  if (op.results.empty()) ++next;
}

Function& Module::add_function(std::string name) {
  return *functions.emplace_back(std::make_unique<Function>(Function{.name = std::move(name)}));
}

const StateVariable* Module::find_state(std::string_view name) const {
  for (const StateVariable& variable : state) {
    if (variable.name == name) return &variable;
  }
  return nullptr;
}

void for_each_use(const Op& op, const std::function<void(Value)>& visit) {
  for (const Value operand : op.operands) visit(operand);
  for (const Block& region : op.regions) {
    for (const auto& inner : region) for_each_use(*inner, visit);
  }
}

Ints layout_of(Value value) {
  if (!value->layout.empty()) return value->layout;
  Ints order(value.rank());
  std::iota(order.begin(), order.end(), 0);
  return order;
}

}  // namespace gradplan::ir

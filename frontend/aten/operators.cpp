#include "frontend/aten/operators.h"

#include <sstream>

#include "ir/ops.h"

namespace gradplan::aten {
namespace {

/// "relu add.Tensor prims::sin" means aten.relu.default, aten.add.Tensor and prims.sin.default.
std::vector<std::string> full_names(std::string_view names) {
  std::vector<std::string> full;
  std::istringstream words{std::string(names)};
  for (std::string name; words >> name;) {
    if (name.find('.') == std::string::npos) name += ".default";
    const size_t colons = name.find("::");
    full.push_back(colons == std::string::npos ? "aten." + name : name.replace(colons, 2, "."));
  }
  return full;
}

}  // namespace

void OperatorTable::add(std::string_view names, const Lowering& lower) {
  for (const std::string& name : full_names(names)) {
    internal_check(
        operators_.try_emplace(name, Operator{.lower = lower, .takes_narrow = takes_narrow_}).second,
        "{} is bound twice", name);
  }
}

void OperatorTable::add_promoting(std::string_view names, const Lowering& lower) {
  add(names, [lower](const Call& call) { return lower(call.promoted()); });
}

void OperatorTable::taking_narrow(void (*add_some)(OperatorTable&)) {
  takes_narrow_ = true;
  add_some(*this);
  takes_narrow_ = false;
}

void OperatorTable::if_empty(std::string_view names, const Lowering& lower) {
  for (const std::string& name : full_names(names)) operators_.at(name).lower_empty = lower;
}

const OperatorTable& operator_table() {
  static const OperatorTable table = [] {
    OperatorTable all;
    for (const auto add : {add_elementwise, add_indexing, add_layers, add_reductions}) add(all);
    for (const auto add : {add_creation, add_shapes}) all.taking_narrow(add);
    return all;
  }();
  return table;
}

Lowering filled_with(double value) {
  return [value](const Call& call) { return ir::constant(call.builder(), call.result, value); };
}

Value unchanged(const Call& call) { return call.self(); }

}  // namespace gradplan::aten

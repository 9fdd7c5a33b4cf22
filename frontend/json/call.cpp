#include "frontend/json/call.h"

#include <algorithm>

namespace gradplan::frontend {
namespace {

std::string describe(const Arity& arity) {
  if (arity.min == arity.max) return fmt::format("{} argument{}", arity.min, arity.min == 1 ? "" : "s");
  if (arity.max == kOneOrMore.max) return "at least one argument";
  return fmt::format("{} to {} arguments", arity.min, arity.max);
}

}  // namespace

Call::Call(Evaluation& evaluation, const Node& node) : evaluation_(evaluation), node_(node) {
  const Arity& arity = node.signature().arity;
  if (!node.args) {
    user_check(arity.min <= 1, location(), "{} takes {}, so it needs 'args'", op_name(), describe(arity));
    if (arity.min == 1) arguments_.emplace_back(evaluation.previous());
    return;
  }
  const std::vector<Field> items = node.args.items();
  node.args.check(items.size() >= arity.min && items.size() <= arity.max, "{} takes {}, but has {}",
                  op_name(), describe(arity), items.size());
  for (const Field& item : items) arguments_.push_back(evaluation.argument(item));
  const auto is_tensor = [](const ops::Argument& argument) { return static_cast<bool>(argument.tensor); };
  node.args.check(items.empty() || std::ranges::any_of(arguments_, is_tensor),
                  "{} needs a tensor among its arguments; 'constant' makes one of a number", op_name());
}

const std::string& Call::op_name() const { return node_.signature().name; }

ir::Value Call::tensor(size_t index) const {
  if (index >= arguments_.size()) return {};
  node_.args.check(static_cast<bool>(arguments_[index].tensor),
                   "argument {} of {} must be a tensor, but is a number", index + 1, op_name());
  return arguments_[index].tensor;
}

ir::Values Call::tensors() const {
  ir::Values values;
  for (size_t index = 0; index < arguments_.size(); ++index) values.push_back(tensor(index));
  return values;
}

ir::Value Call::value_at(std::string_view key) const {
  return (*this)[key] ? evaluation_.value((*this)[key]) : ir::Value();
}

std::optional<ops::Argument> Call::argument_at(std::string_view key) const {
  if (!(*this)[key]) return std::nullopt;
  return evaluation_.argument((*this)[key]);
}

ir::Value Call::state(const std::string& name, const TensorType& type, StateRole role,
                      const Initializer& initializer) const {
  const std::string own_name = node_.layer + "." + name;
  const auto& declarations = evaluation_.graph().declarations;
  if (const auto other = declarations.find(own_name); other != declarations.end()) {
    user_error(location(), "this layer owns '{}', but that name is also used on line {}", own_name,
               other->second.line);
  }
  user_check(is_valid_shape(type.shape), location(),
             "{}: a {} of {} is too large: the limit is 2^48 elements", op_name(), name, to_string(type));
  return evaluation_.declare({own_name, type, role, initializer});
}

void Call::assign(const std::string& name, ir::Value value) const {
  evaluation_.state().assign(evaluation_.prefix() + node_.layer + "." + name, value);
}

}  // namespace gradplan::frontend

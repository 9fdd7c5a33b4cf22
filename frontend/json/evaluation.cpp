#include "frontend/json/evaluation.h"

#include <algorithm>

#include "frontend/json/call.h"
#include "ir/ops.h"
#include "support/suggest.h"

namespace gradplan::frontend {
namespace {

// Blocks that use blocks multiply, so a short description can ask for any number.
constexpr int64_t kMaxNodes = 200'000;

}  // namespace

bool is_model_state(const StateVariable& variable) {
  return variable.role == StateRole::parameter || variable.role == StateRole::buffer;
}

Evaluation::Evaluation(const Graph& graph, ir::Module& module, ir::Function& function, bool training)
    : graph_(graph), step_(std::make_shared<Step>(module, function, training)) {
  for (const Input& input : graph.inputs) {
    builder().location = input.location;
    inputs_[input.name] = ir::input(builder(), input.name, input.type);
  }
}

Evaluation::Evaluation(Evaluation& outer, const Graph& graph, const std::string& prefix,
                       const ir::Values& arguments)
    : graph_(graph), step_(outer.step_), outer_(&outer), prefix_(outer.prefix_ + prefix) {
  for (size_t i = 0; i < arguments.size(); ++i) inputs_[graph.inputs[i].name] = arguments[i];
}

void Evaluation::build(size_t position) {
  const Node& node = graph_.nodes[position];
  user_check(++step_->nodes_built <= kMaxNodes, node.location, "the blocks expand to more than {} nodes",
             kMaxNodes);
  current_ = position;
  builder().location = node.location;
  values_[position] = node.op->build(Call(*this, node)).values;
  const ir::Value first = values_[position].front();
  if (first->name.empty() && !node.name.empty()) first->name = prefix_ + node.name;
  current_ = graph_.nodes.size();
}

void Evaluation::build_all() {
  for (const FreeState& free : graph_.state) {
    builder().location = free.location;
    declare(free.variable);
  }
  for (size_t position = 0; position < graph_.nodes.size(); ++position) build(position);
}

ir::Value Evaluation::declare(StateVariable variable) {
  variable.name = prefix_ + variable.name;
  // Names may hold dots, so an outer graph could spell the state, or the layer that owns it, by itself.
  for (const Evaluation* outer = outer_; outer != nullptr; outer = outer->outer_) {
    const std::string name = variable.name.substr(outer->prefix_.size());
    const std::string owner = name.substr(0, name.rfind('.'));
    const auto same_owner = [&](const Node& node) {
      return node.op->is_layer && node.block == nullptr && node.layer == owner;
    };
    const bool taken =
        outer->graph_.declarations.contains(name) || std::ranges::any_of(outer->graph_.nodes, same_owner);
    user_check(!taken, builder().location, "this block owns '{}', but that name is also used outside it",
               variable.name);
  }
  if (state().find(variable.name) != nullptr) return state().latest(variable.name);
  return state().declare(variable);
}

ir::Value Evaluation::use(NodeResult result) {
  if (current_ < uses_.size()) uses_[current_].push_back(result.position);
  internal_check(!values_[result.position].empty(), "node {} is used before it is built", result.position);
  return values_[result.position][result.index];
}

void Evaluation::replace(ir::Value from, ir::Value to) {
  for (ir::Values& values : values_) std::ranges::replace(values, from, to);
}

ir::Value Evaluation::find(const Field& name) {
  const std::string& text = name.text();
  if (const auto input = inputs_.find(text); input != inputs_.end()) return input->second;
  if (const auto found = graph_.results.find(text); found != graph_.results.end()) {
    name.check(found->second.position < current_, "'{}' is used before it is defined, on line {}", text,
               graph_.nodes[found->second.position].location.line);
    return use(found->second);
  }
  const StateVariable* variable = state().find(prefix_ + text);
  if (variable != nullptr && is_model_state(*variable)) return state().initial(prefix_ + text);
  return sees_outer_ ? outer_->find(name) : ir::Value();
}

ir::Value Evaluation::value(const Field& name) {
  if (!name.is_text()) name.reject("the name of a value");
  if (const ir::Value found = find(name)) return found;
  const std::string& text = name.text();
  name.check(!graph_.sizes.contains(text), "a tensor is needed here, but '{}' is a size", text);
  for (const Evaluation* outer = outer_; outer != nullptr; outer = outer->outer_) {
    name.check(!outer->graph_.declarations.contains(text),
               "'{}' is outside the block; pass it as an argument", text);
  }
  user_error(name.location(), "unknown value '{}'{}", text, did_you_mean(text, visible_names()));
}

ops::Argument Evaluation::argument(const Field& field) {
  if (const auto literal = field.literal()) {
    return std::visit([](auto number) { return ops::Argument(number); }, *literal);
  }
  if (!field.is_text()) field.reject("a number or the name of a value");
  const auto size = graph_.sizes.find(field.text());
  return size != graph_.sizes.end() ? ops::Argument(size->second) : ops::Argument(value(field));
}

ir::Value Evaluation::previous() {
  if (current_ > 0) return use({current_ - 1});
  user_check(inputs_.size() == 1, builder().location,
             "the first node needs 'args', unless there is exactly one input");
  return inputs_.begin()->second;
}

Names Evaluation::visible_names() const {
  Names names = sees_outer_ ? outer_->visible_names() : Names();
  for (const Input& input : graph_.inputs) names.push_back(input.name);
  for (const auto& [name, result] : graph_.results) {
    if (result.position < current_) names.push_back(name);
  }
  for (const StateVariable& variable : step_->state.module().state) {
    if (is_model_state(variable) && variable.name.starts_with(prefix_))
      names.push_back(variable.name.substr(prefix_.size()));
  }
  return names;
}

CheckedGraph check_graph(const Graph& graph) {
  ir::Module scratch;
  // Not training, which makes demands of its own: only the entries that train have to meet those.
  Evaluation evaluation(graph, scratch, scratch.add_function("check"), false);
  evaluation.build_all();
  CheckedGraph checked{scratch.state, evaluation.uses()};
  std::erase_if(checked.state, [](const StateVariable& variable) { return !is_model_state(variable); });
  return checked;
}

}  // namespace gradplan::frontend

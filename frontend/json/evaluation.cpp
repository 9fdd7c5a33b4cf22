#include "frontend/json/evaluation.h"

#include "frontend/json/call.h"
#include "ir/ops.h"
#include "support/suggest.h"

namespace gradplan::frontend {
namespace {

bool is_model_state(const StateVariable& variable) {
  return variable.role == StateRole::parameter || variable.role == StateRole::buffer;
}

}  // namespace

Evaluation::Evaluation(const Graph& graph, ir::Module& module, ir::Function& function, bool training)
    : graph_(graph),
      training_(training),
      builder_(function),
      state_(module, builder_),
      values_(graph.nodes.size()),
      uses_(graph.nodes.size()),
      current_(graph.nodes.size()) {
  for (const Input& input : graph.inputs) {
    builder_.location = input.location;
    inputs_[input.name] = ir::input(builder_, input.name, input.type);
  }
}

void Evaluation::build(size_t position) {
  const Node& node = graph_.nodes[position];
  current_ = position;
  builder_.location = node.location;
  const ir::Value result = node.op->build(Call(*this, node));
  if (result->name.empty()) result->name = node.name;
  values_[position] = result;
  current_ = graph_.nodes.size();
}

ir::Value Evaluation::use(size_t position) {
  if (current_ < uses_.size()) uses_[current_].push_back(position);
  internal_check(static_cast<bool>(values_[position]), "node {} is used before it is built", position);
  return values_[position];
}

ir::Value Evaluation::value(const Field& name) {
  if (!name.is_text()) name.reject("the name of a value");
  const std::string& text = name.text();
  if (const auto input = inputs_.find(text); input != inputs_.end()) return input->second;
  if (const auto node = graph_.node_positions.find(text); node != graph_.node_positions.end()) {
    name.check(node->second < current_, "'{}' is used before it is defined, on line {}", text,
               graph_.nodes[node->second].location.line);
    return use(node->second);
  }
  const StateVariable* variable = state_.module().find_state(text);
  if (variable != nullptr && is_model_state(*variable)) return state_.initial(text);
  name.check(!graph_.sizes.contains(text), "a tensor is needed here, but '{}' is a size", text);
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
  if (current_ > 0) return use(current_ - 1);
  user_check(inputs_.size() == 1, builder_.location,
             "the first node needs 'args', unless there is exactly one input");
  return inputs_.begin()->second;
}

Names Evaluation::visible_names() const {
  Names names;
  for (const Input& input : graph_.inputs) names.push_back(input.name);
  for (const auto& [name, position] : graph_.node_positions) {
    if (position < current_) names.push_back(name);
  }
  for (const StateVariable& variable : state_.module().state) {
    if (is_model_state(variable)) names.push_back(variable.name);
  }
  return names;
}

CheckedGraph check_graph(const Graph& graph) {
  ir::Module scratch;
  // Not training, which makes demands of its own: only the entries that train have to meet those.
  Evaluation evaluation(graph, scratch, scratch.add_function("check"), false);
  for (const FreeState& free : graph.state) {
    evaluation.builder().location = free.location;
    evaluation.state().declare(free.variable);
  }
  for (size_t position = 0; position < graph.nodes.size(); ++position) evaluation.build(position);
  CheckedGraph checked{scratch.state, evaluation.uses()};
  std::erase_if(checked.state, [](const StateVariable& variable) { return !is_model_state(variable); });
  return checked;
}

}  // namespace gradplan::frontend

#include "frontend/json/entries.h"

#include <algorithm>
#include <set>

#include "frontend/json/schedules.h"
#include "frontend/ops/optimizers.h"
#include "ir/ops.h"
#include "ir/rewriter.h"

namespace gradplan::frontend {
namespace {

ops::Optimizer read_optimizer(const Field& field) {
  const Names types{"sgd", "adam", "adamw"};
  const Names sgd_keys{"type", "lr", "weight_decay", "momentum", "dampening", "nesterov", "schedule"};
  const Names adam_keys{"type", "lr", "weight_decay", "betas", "eps", "amsgrad", "schedule"};
  if (!field["type"]) field.expect_keys(field["betas"] || field["eps"] ? adam_keys : sgd_keys);
  const std::string& type = types[field["type"].choice("optimizer", types)];
  field.expect_keys(type == "sgd" ? sgd_keys : adam_keys);

  ops::Optimizer optimizer;
  optimizer.lr = field["lr"].real(optimizer.lr);
  if (field["schedule"]) optimizer.schedule = read_schedule(field["schedule"]);
  optimizer.weight_decay = field["weight_decay"].real(type == "adamw" ? 0.01 : 0);
  if (type == "sgd") {
    optimizer.rule =
        ops::Sgd{field["momentum"].real(0), field["dampening"].real(0), field["nesterov"].flag(false)};
    return optimizer;
  }
  ops::Adam adam{.amsgrad = field["amsgrad"].flag(false), .decoupled_weight_decay = type == "adamw"};
  adam.eps = field["eps"].real(adam.eps);
  if (field["betas"]) {
    const std::vector<Field> betas = field["betas"].items();
    field["betas"].check(betas.size() == 2, "'betas' needs 2 numbers, but has {}", betas.size());
    adam.beta1 = betas[0].real();
    adam.beta2 = betas[1].real();
  }
  optimizer.rule = adam;
  return optimizer;
}

/// "d.c1.weight" is selected by itself, by "d.c1" and by "d".
Names selectors_of(const std::string& parameter) {
  Names selectors{parameter};
  for (size_t dot = parameter.find('.'); dot != std::string::npos; dot = parameter.find('.', dot + 1)) {
    selectors.push_back(parameter.substr(0, dot));
  }
  return selectors;
}

Names trained_parameters(const Field& selection, const ir::Module& module) {
  std::set<std::string> wanted;
  if (selection) {
    for (const Field& item : selection.items()) wanted.insert(item.text());
  }
  Names parameters;
  std::set<std::string> known;
  for (const StateVariable& variable : module.state) {
    if (variable.role != StateRole::parameter) continue;
    const Names selectors = selectors_of(variable.name);
    known.insert(selectors.begin(), selectors.end());
    if (!selection ||
        std::ranges::any_of(selectors, [&](const auto& each) { return wanted.contains(each); })) {
      parameters.push_back(variable.name);
    }
  }
  if (selection) {
    for (const Field& item : selection.items())
      item.choice("parameter or layer", {known.begin(), known.end()});
  }
  return parameters;
}

std::vector<Field> outputs_of(const Field& entry) {
  if (entry["outputs"]) return entry["outputs"].items();
  return entry["minimize"] ? std::vector{entry["minimize"]} : std::vector<Field>();
}

void build_needed_nodes(const Field& entry, Evaluation& evaluation, const Uses& uses) {
  std::vector<Field> roots = outputs_of(entry);
  if (entry["minimize"]) roots.push_back(entry["minimize"]);
  for (const Field& update : entry["updates"].members()) roots.push_back(update);
  entry.check(!roots.empty(), "the entry does nothing: it needs 'outputs', 'minimize' or 'updates'");

  const auto& results = evaluation.graph().results;
  std::vector<bool> needed(uses.size());
  for (const Field& root : roots) {
    if (root.is_text() && results.contains(root.text())) needed[results.at(root.text()).position] = true;
  }
  for (size_t position = uses.size(); position-- > 0;) {
    if (!needed[position]) continue;
    for (const size_t used : uses[position]) needed[used] = true;
  }
  for (size_t position = 0; position < uses.size(); ++position) {
    if (needed[position]) evaluation.build(position);
  }
}

void build_optimizer(const Field& entry, Evaluation& evaluation, const std::string& prefix) {
  const Field minimize = entry["minimize"];
  if (!minimize) {
    for (const char* key : {"optimizer", "parameters"})
      entry[key].check(!entry[key], "'{}' needs 'minimize'", key);
    return;
  }
  evaluation.builder().location = minimize.location();
  const ir::Value loss = evaluation.value(minimize);
  minimize.check(is_float(loss.dtype()) && loss.type().elements() == 1,
                 "'minimize' needs a float scalar, but '{}' is {}", minimize.text(), to_string(loss.type()));
  const Field settings = entry["optimizer"].as_node(entry.location().node + ".optimizer");
  ops::Optimizer optimizer = read_optimizer(settings);
  optimizer.prefix = prefix;
  for (const Input& input : evaluation.graph().inputs) {
    settings.check(input.name != prefix + "lr", "the learning rate is called '{}', but so is an input",
                   input.name);
  }
  evaluation.builder().location = settings.location();
  ops::minimize(evaluation.state(), loss,
                trained_parameters(entry["parameters"], evaluation.state().module()), optimizer);
}

void build_updates(const Field& entry, Evaluation& evaluation) {
  Names buffers;
  for (const FreeState& free : evaluation.graph().state) {
    if (free.variable.role == StateRole::buffer) buffers.push_back(free.variable.name);
  }
  for (const Field& update : entry["updates"].members()) {
    update.check(std::ranges::find(buffers, update.key()) != buffers.end(), "'{}' is not one of 'buffers'{}",
                 update.key(), hint(update.key(), buffers));
    evaluation.builder().location = update.location();
    evaluation.state().assign(update.key(), evaluation.value(update));
  }
}

void build_outputs(const Field& entry, Evaluation& evaluation) {
  std::set<std::string> names;
  for (const Field& output : outputs_of(entry)) {
    evaluation.builder().location = output.location();
    const ir::Value value = evaluation.value(output);
    output.check(names.insert(output.text()).second, "the output '{}' is listed twice", output.text());
    ir::output(output.text(), value);
  }
}

}  // namespace

std::vector<std::unique_ptr<ir::Function>> build_entries(const Field& entries, const Graph& graph,
                                                         const Uses& uses, ir::Module& module) {
  const std::vector<Field> members = entries.members();
  entries.check(!members.empty(), "the description needs 'entries', with at least one entry");
  const auto optimizers = std::ranges::count_if(
      members, [](const Field& entry) { return entry.is_object() && entry["minimize"]; });

  std::vector<std::unique_ptr<ir::Function>> functions;
  for (const Field& member : members) {
    const Field entry = member.as_node("entries." + member.key());
    check_name(entry.key(), member.location());
    entry.expect_keys({"training", "outputs", "minimize", "optimizer", "parameters", "updates"});
    ir::Function& function =
        *functions.emplace_back(std::make_unique<ir::Function>(ir::Function{entry.key()}));
    Evaluation evaluation(graph, module, function, entry["training"].flag(true));
    build_needed_nodes(entry, evaluation, uses);
    build_optimizer(entry, evaluation, optimizers > 1 ? entry.key() + "." : "");
    build_updates(entry, evaluation);
    evaluation.state().commit();
    build_outputs(entry, evaluation);
    ir::remove_dead_ops(function);
  }
  return functions;
}

}  // namespace gradplan::frontend

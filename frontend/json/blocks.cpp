#include "frontend/json/blocks.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/regions.h"

namespace gradplan::frontend {
namespace {

using ir::Value;
using ir::Values;

/// Building a block recurses into those that it uses.
constexpr int kMaxBlockDepth = 128;
/// As many as text IR may nest.
constexpr size_t kMaxRegionDepth = 32;

Names texts(const Field& list) {
  Names names;
  if (!list) return names;
  for (const Field& item : list.items()) names.push_back(item.text());
  return names;
}

/// The description's sizes, then the block's own, as `use` sets them or else by default.
Sizes sizes_for(const Block& block, const Field& use) {
  Sizes sizes = *block.outer_sizes;
  for (const Field& size : block.definition.with_sizes(sizes)["sizes"].members()) {
    const Field given = use[size.key()];
    const int64_t value = given || size.is_null() ? given.size() : size.size();
    sizes[size.key()] = value;
  }
  return sizes;
}

/// One use of a block.
class Instance {
 public:
  explicit Instance(const Call& call)
      : call_(call),
        sizes_(sizes_for(*call.node().block, call.node().attributes)),
        definition_(call.node().block->definition.with_sizes(sizes_).as_node(call.location().node)),
        graph_(
            read_block_graph(definition_, {sizes_, call.node().block->usable, call.location().node + "."})) {}

  Values build(const Values& arguments) const {
    user_check(call_.builder().open_blocks().size() <= kMaxRegionDepth + 1, call_.location(),
               "checkpoints, scans and backwards nest more than {} deep", kMaxRegionDepth);
    Evaluation forward(call_.evaluation(), graph_, call_.node().layer + ".", arguments);
    forward.build_all();
    Values outputs;
    for (const Field& name : definition_["outputs"] ? definition_["outputs"].items() : std::vector<Field>()) {
      outputs.push_back(forward.value(name));
    }
    if (outputs.empty()) outputs.push_back(forward.previous());
    if (definition_["backward"]) outputs = with_backward(forward, arguments, outputs);
    call_.builder().location = call_.location();
    return outputs;
  }

 private:
  Values with_backward(Evaluation& forward, const Values& arguments, const Values& outputs) const {
    const Field backward = definition_["backward"];
    Graph inherited(sizes_, graph_.blocks, graph_.label + "backward.");
    inherited.declarations = graph_.declarations;
    const Graph graph = read_block_graph(backward, inherited);
    backward["inputs"].check(
        graph.inputs.size() == outputs.size(),
        "'inputs' needs a name for the gradient of each of the block's {} output(s), but has {}",
        outputs.size(), graph.inputs.size());
    for (const Value output : outputs) {
      backward.check(is_float(output.dtype()), "a block with a 'backward' must give floats, not {}",
                     to_string(output.type()));
    }
    Values inputs = arguments;
    std::erase_if(inputs, [](Value input) { return !is_float(input.dtype()); });
    call_.builder().location = backward.location();
    const Values results = ir::custom_vjp(outputs, inputs, [&](const Values& given) {
      // The backward's own derivative must pass through the custom gradient too.
      for (size_t i = 0; i < outputs.size(); ++i) forward.replace(outputs[i], given[i]);
      Evaluation evaluation(forward, graph, "backward.", {given.begin() + std::ssize(outputs), given.end()});
      evaluation.see_names_of_outer();
      evaluation.build_all();
      return gradients(backward, evaluation, arguments);
    });
    for (const StateVariable& variable : forward.state().module().state) {
      backward.check(!variable.name.starts_with(forward.prefix()) || !is_model_state(variable),
                     "a block with a 'backward' cannot own state, such as '{}'; pass it as an argument",
                     variable.name);
    }
    return results;
  }

  /// One for each float argument.
  static Values gradients(const Field& backward, Evaluation& evaluation, const Values& arguments) {
    const std::vector<Field> names = backward["outputs"].items();
    backward["outputs"].check(
        names.size() == arguments.size(),
        "'outputs' needs a gradient or null for each of the block's {} input(s), but has {}",
        arguments.size(), names.size());
    Values gradients;
    for (size_t i = 0; i < names.size(); ++i) {
      const Value gradient = names[i] ? evaluation.value(names[i]) : Value();
      const TensorType& type = arguments[i].type();
      if (gradient) {
        names[i].check(gradient.type() == type && is_float(type.dtype),
                       "'{}' is {}, so it cannot be the gradient of input {}, which is {}", names[i].text(),
                       to_string(gradient.type()), i + 1, to_string(type));
      }
      if (is_float(type.dtype)) gradients.push_back(gradient);
    }
    return gradients;
  }

  const Call& call_;
  Sizes sizes_;
  Field definition_;
  Graph graph_;
};

/// State that the block updates leaves the region with its outputs.
Values checkpoint(const Call& call) {
  ops::StepState& state = call.evaluation().state();
  const size_t before = state.assignments();
  Names updated;
  Values results = ir::checkpoint(call.builder(), [&] {
    Values values = Instance(call).build(call.tensors());
    updated = state.assigned_since(before);
    for (const std::string& name : updated) values.push_back(state.latest(name));
    return values;
  });
  for (; !updated.empty(); updated.pop_back(), results.pop_back())
    state.assign(updated.back(), results.back());
  return results;
}

/// The positions among the block's inputs that an attribute names. None is among `taken`.
ir::Ints named_inputs(const Call& call, const char* key, ir::Ints taken) {
  ir::Ints positions;
  if (!call[key]) return positions;
  for (const Field& name : call[key].one_or_more()) {
    positions.push_back(static_cast<int64_t>(name.choice("input", call.node().block->inputs)));
    name.check(!ir::contains(taken, positions.back()), "the input '{}' is listed twice", name.text());
    taken.push_back(positions.back());
  }
  return positions;
}

int64_t count_steps(const Call& call, const Values& arguments, const ir::Ints& walked) {
  call["steps"].check(call["steps"] || !walked.empty(), "scan needs 'over' or 'steps'");
  const Value first = walked.empty() ? Value() : arguments[walked[0]];
  const int64_t steps = call["steps"].size(first && first.rank() > 0 ? first.shape()[0] : 1);
  for (const int64_t position : walked) {
    const Value rows = arguments[position];
    call["over"].check(rows.rank() > 0 && rows.shape()[0] == steps,
                       "the input '{}' needs a row for each of {} steps, but is {}",
                       call.node().block->inputs[position], steps, to_string(rows.type()));
  }
  return steps;
}

void check_carried(const Call& call, const Values& arguments, const ir::Ints& carried,
                   const Values& outputs) {
  call["carry"].check(outputs.size() >= carried.size(),
                      "the block needs an output for each of {} carried inputs, but has {}", carried.size(),
                      outputs.size());
  for (size_t i = 0; i < carried.size(); ++i) {
    const TensorType& type = arguments[carried[i]].type();
    call["carry"].check(
        outputs[i].type() == type, "the input '{}' is {}, but output {}, its next value, is {}",
        call.node().block->inputs[carried[i]], to_string(type), i + 1, to_string(outputs[i].type()));
  }
}

Values scan(const Call& call) {
  Values arguments = call.tensors();
  const ir::Ints carried = named_inputs(call, "carry", {});
  const ir::Ints walked = named_inputs(call, "over", carried);
  const int64_t steps = count_steps(call, arguments, walked);
  Values rows = ir::pick(arguments, walked);
  rows.push_back(ir::iota(call.builder(), {DType::i64, {steps}}, 0));

  const ops::StepState& state = call.evaluation().state();
  const size_t before = state.assignments();
  const auto body = [&](const Values& given) {
    auto next = given.begin();
    for (const int64_t position : carried) arguments[position] = *next++;
    for (const int64_t position : walked) arguments[position] = *next++;
    const ops::Generator::Trip trip(call.generator(), *next, steps);
    Values outputs = Instance(call).build(arguments);
    check_carried(call, arguments, carried, outputs);
    for (const std::string& name : state.assigned_since(before)) {
      user_error(call.location(), "a block in a scan cannot update state, as it would '{}'", name);
    }
    return outputs;
  };
  return ir::scan(call.builder(), steps, ir::pick(arguments, carried), rows, body,
                  call["reverse"].flag(false));
}

void check_sizes(const Field& declared, Names& names) {
  Names reserved{"name", "op", "args", "layer"};
  for (const Operator& each : block_operators())
    reserved.insert(reserved.end(), each.attributes.begin(), each.attributes.end());
  for (const Field& size : declared.members()) {
    check_size_name(size);
    size.check(!ir::contains(reserved, size.key()),
               "'{}' cannot name a block's size, since nodes have that key", size.key());
    names.push_back(size.key());
  }
}

std::unique_ptr<Block> read_block(const Field& field, const Sizes& sizes, const Blocks& earlier) {
  check_name(field.key(), field.location());
  field.check(!ir::contains(operator_names({}), field.key()), "the name '{}' is already that of an operator",
              field.key());
  field.expect_keys({"inputs", "sizes", "parameters", "buffers", "graph", "outputs", "backward"});
  if (field["backward"]) field["backward"].expect_keys({"inputs", "graph", "outputs"});
  field["graph"].check(!field["graph"].items().empty() || field["outputs"],
                       "the block needs nodes or 'outputs'");

  const Names inputs = texts(field["inputs"]);
  Operator op{.name = field.key(),
              .arity = {inputs.size()},
              .build = [](const Call& call) { return Instance(call).build(call.tensors()); },
              .is_layer = true};
  check_sizes(field["sizes"], op.attributes);
  if (field["outputs"]) {
    for (const Field& output : field["outputs"].items()) op.results.push_back(output.text());
    field["outputs"].check(!op.results.empty(), "'outputs' cannot be empty");
  }

  int depth = 1;
  for (const Block* used : check_nodes(field, earlier)) depth = std::max(depth, used->depth + 1);
  field.check(depth <= kMaxBlockDepth, "blocks nest more than {} deep", kMaxBlockDepth);
  return std::make_unique<Block>(Block{field, inputs, std::move(op), &sizes, earlier, depth});
}

}  // namespace

std::vector<std::unique_ptr<Block>> read_blocks(const Field& section, const Sizes& sizes) {
  std::vector<std::unique_ptr<Block>> blocks;
  Blocks earlier;
  for (const Field& member : section.members()) {
    earlier.push_back(
        blocks.emplace_back(read_block(member.as_node("blocks." + member.key()), sizes, earlier)).get());
  }
  return blocks;
}

const std::vector<Operator>& block_operators() {
  static const std::vector<Operator> table{
      {"checkpoint", {}, {"block"}, checkpoint, true},
      {"scan", {}, {"block", "carry", "over", "steps", "reverse"}, scan, true}};
  return table;
}

}  // namespace gradplan::frontend

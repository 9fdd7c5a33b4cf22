#include "frontend/json/graph.h"

#include <algorithm>
#include <cmath>

#include "frontend/json/blocks.h"
#include "ir/axes.h"
#include "support/suggest.h"

namespace gradplan::frontend {
namespace {

constexpr std::string_view kCallOp = "call";

void declare(Graph& graph, const std::string& name, const Field& field) {
  check_name(name, field.location());
  field.check(!graph.sizes.contains(name), "the name '{}' is already that of a size", name);
  field.check(name != "inf" && name != "-inf" && name != "nan", "'{}' is a number, so it cannot be a name",
              name);
  const auto [first, is_new] = graph.declarations.emplace(name, field.location());
  field.check(is_new, "the name '{}' is already used on line {}", name, first->second.line);
}

Initializer read_initializer(const Field& init, DType dtype) {
  if (!init.is_object()) {
    const double value = init.real(0);
    init.check(is_float(dtype) || static_cast<double>(ir::make_scalar(dtype, value).integer) == value,
               "{} is not a value of type {}", value, to_string(dtype));
    return {.a = value};
  }
  const bool uniform = init["type"].choice("initializer", {"uniform", "normal"}) == 0;
  const char* const first = uniform ? "a" : "mean";
  const char* const second = uniform ? "b" : "std";
  init.expect_keys({"type", first, second});
  const Initializer result{uniform ? Initializer::Kind::uniform : Initializer::Kind::normal,
                           init[first].real(0), init[second].real(1)};
  init.check(is_float(dtype), "a random initializer needs a float type, not {}", to_string(dtype));
  init.check(std::isfinite(result.b - result.a), "'{}' and '{}' must be finite", first, second);
  const double least = uniform ? result.a : 0;
  init[second].check(result.b >= least, "'{}' must be at least {}, but is {}", second, least, result.b);
  return result;
}

void read_state(Graph& graph, const Field& section, StateRole role) {
  for (const Field& member : section.members()) {
    const Field field = member.as_node(graph.label + member.key());
    declare(graph, field.key(), field);
    if (field.is_object()) field.expect_keys({"type", "init"});
    StateVariable variable{field.key(), (field.is_object() ? field["type"] : field).type(), role};
    field.check(role != StateRole::parameter || is_float(variable.type.dtype),
                "a parameter needs a float type, not {}", to_string(variable.type.dtype));
    if (field.is_object()) variable.initializer = read_initializer(field["init"], variable.type.dtype);
    graph.state.push_back({std::move(variable), field.location()});
  }
}

std::vector<const Operator*> all_operators(const Blocks& blocks) {
  std::vector<const Operator*> all;
  for (const std::vector<Operator>* table : {&layers(), &functions(), &block_operators()}) {
    for (const Operator& each : *table) all.push_back(&each);
  }
  for (const Block* block : blocks) all.push_back(&block->op);
  return all;
}

const Operator& find_operator(const Field& op, const Blocks& blocks) {
  for (const Operator* each : all_operators(blocks)) {
    if (each->name == op.text()) return *each;
  }
  user_error(op.location(), "unknown operator '{}'{}", op.text(),
             did_you_mean(op.text(), operator_names(blocks)));
}

/// The block that a node uses as its operator or names as its `block`, or null.
const Block* find_block(const Field& node, const Operator& op, const Blocks& blocks) {
  Names names;
  for (const Block* block : blocks) {
    if (&block->op == &op) return block;
    names.push_back(block->op.name);
  }
  if (!ir::contains(op.attributes, "block") || !node["block"]) return nullptr;
  return blocks[node["block"].choice("block", names)];
}

/// The earlier node that a `call` applies again.
const Node& find_layer(const Graph& graph, const Field& layer) {
  Names names;
  for (const Node& node : graph.nodes) {
    const bool given_weights = node.block == nullptr && node.args.is_list() && node.args.items().size() > 1;
    if (node.name.empty() || !node.op->is_layer || given_weights) continue;
    if (node.name == layer.text()) return node;
    names.push_back(node.name);
  }
  user_error(layer.location(), "there is no earlier layer '{}'{}", layer.text(), hint(layer.text(), names));
}

/// The node's object, labelled with its name, or else its position and operator.
Field labelled(const Graph& graph, const Field& item) {
  const std::string place = fmt::format("{}graph[{}]", graph.label, graph.nodes.size());
  Field placed = item.as_node(place);
  if (placed["name"].is_text() && !placed["name"].text().empty())
    return item.as_node(graph.label + placed["name"].text());
  if (!placed["op"].is_text()) return placed;
  return item.as_node(fmt::format("{} ({})", place, placed["op"].text()));
}

/// The node's own name means its first result. If it has several, each also has a name that starts with it.
void declare_results(Graph& graph, const Node& node, const Field& name) {
  const auto add = [&](const std::string& result, size_t index) {
    declare(graph, result, name);
    graph.results[result] = {graph.nodes.size(), index};
  };
  add(node.name, 0);
  const Names& results = node.signature().results;
  for (size_t index = 0; results.size() > 1 && index < results.size(); ++index) {
    // A scan may both carry and stack one value.
    const bool repeated = ir::position_of(results, results[index]) < static_cast<int64_t>(index);
    add(node.name + "." + results[index] + (repeated ? ".all" : ""), index);
  }
}

void read_node(Graph& graph, const Field& item) {
  const Field field = labelled(graph, item);
  Names keys{"name", "op", "args"};
  if (!field["op"]) {
    for (const Field& member : field.members()) {
      member.check(member.key() == "op" || did_you_mean(member.key(), {"op"}).empty(),
                   "unknown key '{}'; did you mean 'op'?", member.key());
    }
  }
  Node node{.attributes = field, .args = field["args"], .location = field["op"].location()};
  if (field["name"]) node.name = field["name"].text();
  if (field["op"].text() == kCallOp) {
    keys.emplace_back("layer");
    field.expect_keys(keys);
    const Field name = field["layer"];
    const Node& layer = find_layer(graph, name);
    node.args.check(!node.args || layer.block != nullptr || node.args.items().size() == 1,
                    "call takes 1 argument");
    node.op = layer.op;
    node.block = layer.block;
    node.layer = layer.layer;
    node.attributes = layer.attributes.as_node(node.location.node);
  } else {
    node.op = &find_operator(field["op"], graph.blocks);
    node.block = find_block(field, *node.op, graph.blocks);
    keys.insert(keys.end(), node.op->attributes.begin(), node.op->attributes.end());
    if (node.block != nullptr && node.op != &node.block->op) {
      keys.insert(keys.end(), node.block->op.attributes.begin(), node.block->op.attributes.end());
    }
    field.expect_keys(keys);
    if (node.block == nullptr && ir::contains(keys, "block")) field["block"].reject("the name of a block");
    // As in nn.Sequential, a layer without a name goes by its position.
    node.layer = field["name"] ? node.name : std::to_string(graph.nodes.size());
  }
  if (field["name"]) declare_results(graph, node, field["name"]);
  graph.nodes.push_back(std::move(node));
}

void read_nodes(Graph& graph, const Field& list) {
  for (const Field& item : list.items()) read_node(graph, item);
  for (size_t position = 0; position < graph.nodes.size(); ++position) {
    const Node& node = graph.nodes[position];
    user_check(!node.op->is_layer || node.layer != std::to_string(position) || !node.name.empty() ||
                   !graph.results.contains(node.layer),
               node.location, "this layer needs a name, since another node is called '{}'", node.layer);
  }
}

void read_sections(Graph& graph, const Field& owner) {
  read_state(graph, owner["parameters"], StateRole::parameter);
  read_state(graph, owner["buffers"], StateRole::buffer);
  read_nodes(graph, owner["graph"]);
}

}  // namespace

const Operator& Node::signature() const { return block != nullptr ? block->op : *op; }

void check_name(const std::string& name, const Location& location) {
  const auto is_bad = [](char letter) { return static_cast<unsigned char>(letter) < ' ' || letter == '='; };
  user_check(!name.empty() && std::ranges::none_of(name, is_bad), location,
             "a name cannot be empty or hold '=' or a control character: {}", ir::quote(name));
}

void check_size_name(const Field& size) {
  size.check(is_size_name(size.key()) && size.key() != "inf" && size.key() != "nan",
             "'{}' cannot name a size: use letters, digits and underscores, and start with a letter",
             size.key());
}

Names operator_names(const Blocks& blocks) {
  Names names{std::string(kCallOp)};
  for (const Operator* each : all_operators(blocks)) names.push_back(each->name);
  return names;
}

Blocks check_nodes(const Field& block, const Blocks& blocks) {
  const Sizes none;
  Graph forward(none, blocks, block.location().node + ".");
  read_nodes(forward, block["graph"]);
  Graph backward(none, blocks, forward.label + "backward.");
  if (block["backward"]) read_nodes(backward, block["backward"]["graph"]);
  Blocks used;
  for (const Graph* graph : {&forward, &backward}) {
    for (const Node& node : graph->nodes) {
      if (node.block != nullptr) used.push_back(node.block);
    }
  }
  return used;
}

Graph read_main_graph(const Field& description, const Sizes& sizes, const Blocks& blocks) {
  Graph graph(sizes, blocks, "");
  for (const Field& member : description["inputs"].members()) {
    const Field field = member.as_node(member.key());
    declare(graph, field.key(), field);
    graph.inputs.push_back({field.key(), field.type(), field.location()});
  }
  read_sections(graph, description);
  return graph;
}

Graph read_block_graph(const Field& block, Graph graph) {
  for (const Field& name : block["inputs"] ? block["inputs"].items() : std::vector<Field>()) {
    declare(graph, name.text(), name);
    graph.inputs.push_back({name.text(), {}, name.location()});
  }
  read_sections(graph, block);
  return graph;
}

}  // namespace gradplan::frontend

#include "frontend/json/graph.h"

#include <algorithm>
#include <cmath>

#include "frontend/json/call.h"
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
    const Field field = member.as_node(member.key());
    declare(graph, field.key(), field);
    if (field.is_object()) field.expect_keys({"type", "init"});
    StateVariable variable{field.key(), (field.is_object() ? field["type"] : field).type(), role};
    field.check(role != StateRole::parameter || is_float(variable.type.dtype),
                "a parameter needs a float type, not {}", to_string(variable.type.dtype));
    if (field.is_object()) variable.initializer = read_initializer(field["init"], variable.type.dtype);
    graph.state.push_back({std::move(variable), field.location()});
  }
}

const Operator& find_operator(const Field& op) {
  Names names{std::string(kCallOp)};
  for (const std::vector<Operator>* table : {&layers(), &functions()}) {
    for (const Operator& each : *table) {
      if (each.name == op.text()) return each;
      names.push_back(each.name);
    }
  }
  user_error(op.location(), "unknown operator '{}'{}", op.text(), did_you_mean(op.text(), names));
}

/// The earlier node that a `call` applies again.
const Node& find_layer(const Graph& graph, const Field& layer) {
  Names names;
  for (const Node& node : graph.nodes) {
    const bool given_weights = node.args.is_list() && node.args.items().size() > 1;
    if (node.name.empty() || !node.op->is_layer || given_weights) continue;
    if (node.name == layer.text()) return node;
    names.push_back(node.name);
  }
  user_error(layer.location(), "there is no earlier layer '{}'{}", layer.text(), hint(layer.text(), names));
}

/// The node's object, labelled with its name, or else its position and operator.
Field labelled(const Field& item, size_t position) {
  Field placed = item.as_node(fmt::format("graph[{}]", position));
  if (placed["name"].is_text() && !placed["name"].text().empty()) return item.as_node(placed["name"].text());
  if (!placed["op"].is_text()) return placed;
  return item.as_node(fmt::format("graph[{}] ({})", position, placed["op"].text()));
}

void read_node(Graph& graph, const Field& item) {
  const size_t position = graph.nodes.size();
  const Field field = labelled(item, position);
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
    const Node& layer = find_layer(graph, field["layer"]);
    node.args.check(!node.args || node.args.items().size() == 1, "call takes 1 argument");
    node.op = layer.op;
    node.layer = layer.layer;
    node.attributes = layer.attributes.as_node(node.location.node);
  } else {
    node.op = &find_operator(field["op"]);
    keys.insert(keys.end(), node.op->attributes.begin(), node.op->attributes.end());
    field.expect_keys(keys);
    // As in nn.Sequential, a layer without a name goes by its position.
    node.layer = field["name"] ? node.name : std::to_string(position);
  }
  if (field["name"]) {
    declare(graph, node.name, field["name"]);
    graph.node_positions[node.name] = position;
  }
  graph.nodes.push_back(std::move(node));
}

}  // namespace

void check_name(const std::string& name, const Location& location) {
  const auto is_bad = [](char letter) { return static_cast<unsigned char>(letter) < ' ' || letter == '='; };
  user_check(!name.empty() && std::ranges::none_of(name, is_bad), location,
             "a name cannot be empty or hold '=' or a control character: {}", ir::quote(name));
}

Graph::Graph(const Field& description, const Sizes& sizes) : sizes(sizes) {
  for (const Field& member : description["inputs"].members()) {
    const Field field = member.as_node(member.key());
    declare(*this, field.key(), field);
    inputs.push_back({field.key(), field.type(), field.location()});
  }
  read_state(*this, description["parameters"], StateRole::parameter);
  read_state(*this, description["buffers"], StateRole::buffer);
  for (const Field& item : description["graph"].items()) read_node(*this, item);
  for (size_t position = 0; position < nodes.size(); ++position) {
    const Node& node = nodes[position];
    user_check(!node.op->is_layer || node.layer != std::to_string(position) || !node.name.empty() ||
                   !node_positions.contains(node.layer),
               node.location, "this layer needs a name, since another node is called '{}'", node.layer);
  }
}

}  // namespace gradplan::frontend

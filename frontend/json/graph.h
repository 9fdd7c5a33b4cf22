#pragma once

#include "frontend/json/field.h"
#include "support/state.h"

namespace gradplan::frontend {

struct Block;
struct Operator;

using Blocks = std::vector<const Block*>;

struct Input {
  std::string name;
  TensorType type;  ///< Unset in a block, whose inputs take any.
  Location location;
};

/// A parameter or buffer that belongs to no layer.
struct FreeState {
  StateVariable variable;
  Location location;
};

struct Node {
  const Operator* op = nullptr;
  const Block* block = nullptr;  ///< The one that it uses, if any.
  std::string name;              ///< Empty if it has none.
  std::string layer;             ///< Starts the names of its state.
  Field attributes;              ///< The node's own object or, for a `call`, that of the layer.
  Field args;
  Location location;

  /// What decides its arguments and results: its block, or else its operator.
  const Operator& signature() const;
};

/// One of the values that a node gives.
struct NodeResult {
  size_t position = 0;
  size_t index = 0;
};

/// What a description, a block or its backward declares, for one value of each size. Its names are distinct
/// and its keys are known, but what the nodes say has not been looked at.
struct Graph {
  /// A graph with nothing in it yet.
  Graph(const Sizes& sizes, Blocks blocks, std::string label)
      : sizes(sizes), blocks(std::move(blocks)), label(std::move(label)) {}

  const Sizes& sizes;
  Blocks blocks;      ///< Those that its nodes may use.
  std::string label;  ///< Starts the names of its nodes in messages.
  std::vector<Input> inputs;
  std::vector<FreeState> state;
  std::vector<Node> nodes;
  std::map<std::string, NodeResult> results;     ///< Of the named nodes.
  std::map<std::string, Location> declarations;  ///< Of every input, free state and named result.
};

// These borrow the sizes and the JSON, and throw UserError.
Graph read_main_graph(const Field& description, const Sizes& sizes, const Blocks& blocks);
/// Adds to `graph` what a block, or its backward, declares.
Graph read_block_graph(const Field& block, Graph graph);
/// Checks the operators and keys of a block's nodes, which do not depend on how it is used. Gives the
/// blocks that they use.
Blocks check_nodes(const Field& block, const Blocks& blocks);
/// The operators' names, then those of `blocks`.
Names operator_names(const Blocks& blocks);

/// Refuses a name that a command line could not spell.
void check_name(const std::string& name, const Location& location);
/// Refuses a member of `sizes` whose key an expression could not spell.
void check_size_name(const Field& size);

}  // namespace gradplan::frontend

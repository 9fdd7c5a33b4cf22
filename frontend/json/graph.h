#pragma once

#include "frontend/json/field.h"
#include "support/state.h"

namespace gradplan::frontend {

struct Operator;

struct Input {
  std::string name;
  TensorType type;
  Location location;
};

/// A parameter or buffer that belongs to no layer.
struct FreeState {
  StateVariable variable;
  Location location;
};

struct Node {
  const Operator* op = nullptr;
  std::string name;   ///< Empty if it has none.
  std::string layer;  ///< Starts the names of its state.
  Field attributes;   ///< The node's own object or, for a `call`, that of the layer.
  Field args;
  Location location;
};

/// What a description declares, for one value of each size. Its names are distinct and its keys are known,
/// but what the nodes say has not been looked at.
struct Graph {
  /// Borrows `sizes` and the JSON. Throws UserError.
  Graph(const Field& description, const Sizes& sizes);

  const Sizes& sizes;
  std::vector<Input> inputs;
  std::vector<FreeState> state;
  std::vector<Node> nodes;
  std::map<std::string, size_t> node_positions;
  std::map<std::string, Location> declarations;  ///< Of every input, free state and named node.
};

/// Refuses a name that a command line could not spell.
void check_name(const std::string& name, const Location& location);

}  // namespace gradplan::frontend

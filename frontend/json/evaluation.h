#pragma once

#include "frontend/json/graph.h"
#include "frontend/ops/ops.h"
#include "frontend/ops/random.h"

namespace gradplan::frontend {

/// For each node, the positions of the nodes whose values it takes.
using Uses = std::vector<std::vector<size_t>>;

/// Builds nodes of a graph into one function, and resolves the names that they use.
class Evaluation {
 public:
  /// Builds every input, in the order of their declarations.
  Evaluation(const Graph& graph, ir::Module& module, ir::Function& function, bool training);

  /// Builds a node. Those that it uses must have been built.
  void build(size_t position);

  /// The input, earlier node, parameter or buffer that `name` names. State has its value from the start of
  /// the call.
  ir::Value value(const Field& name);
  /// A value, a number or a size.
  ops::Argument argument(const Field& field);
  /// What a node without `args` takes: the node before it, or the only input if it is the first.
  ir::Value previous();

  const Graph& graph() const { return graph_; }
  bool training() const { return training_; }
  const Uses& uses() const { return uses_; }
  ir::Builder& builder() { return builder_; }
  ops::StepState& state() { return state_; }
  ops::Generator& generator() { return generator_; }

 private:
  ir::Value use(size_t position);
  Names visible_names() const;

  const Graph& graph_;
  bool training_;
  ir::Builder builder_;
  ops::StepState state_;
  ops::Generator generator_{state_};
  std::map<std::string, ir::Value> inputs_;
  ir::Values values_;
  Uses uses_;
  size_t current_;  ///< The node being built, or else the number of nodes.
};

/// What building every node, whether or not an entry needs it, finds out.
struct CheckedGraph {
  std::vector<StateVariable> state;  ///< The parameters and buffers.
  Uses uses;
};

/// Throws UserError at the first bad node.
CheckedGraph check_graph(const Graph& graph);

}  // namespace gradplan::frontend

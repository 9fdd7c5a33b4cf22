#pragma once

#include "frontend/json/graph.h"
#include "frontend/ops/ops.h"
#include "frontend/ops/random.h"

namespace gradplan::frontend {

/// For each node, the positions of the nodes whose values it takes.
using Uses = std::vector<std::vector<size_t>>;

bool is_model_state(const StateVariable& variable);

/// Builds nodes of a graph into a function, and resolves the names that they use.
class Evaluation {
 public:
  /// For the main graph. Builds every input, in the order of their declarations.
  Evaluation(const Graph& graph, ir::Module& module, ir::Function& function, bool training);
  /// For a block that a node of `outer` uses. `prefix` starts the names of its state within `outer`.
  Evaluation(Evaluation& outer, const Graph& graph, const std::string& prefix, const ir::Values& arguments);

  /// Lets a backward use the values of its block.
  void see_names_of_outer() { sees_outer_ = true; }

  /// Builds a node. Those that it uses must have been built.
  void build(size_t position);
  /// Declares the graph's own state, and builds every node.
  void build_all();

  /// The input, earlier node, parameter or buffer that `name` names. State has its value from the start of
  /// the call.
  ir::Value value(const Field& name);
  /// A value, a number or a size.
  ops::Argument argument(const Field& field);
  /// What a node without `args` takes: the node before it, or the only input if it is the first.
  ir::Value previous();
  /// Makes the nodes that gave `from` give `to`.
  void replace(ir::Value from, ir::Value to);

  /// The latest value of state, by its name within this graph. Its first use fixes its type.
  ir::Value declare(StateVariable variable);

  const Graph& graph() const { return graph_; }
  /// What the full names of this graph's state start with.
  const std::string& prefix() const { return prefix_; }
  const Uses& uses() const { return uses_; }
  bool training() const { return step_->training; }
  ir::Builder& builder() { return step_->builder; }
  ops::StepState& state() { return step_->state; }
  ops::Generator& generator() { return step_->generator; }

 private:
  /// What the graphs of one function share.
  struct Step {
    Step(ir::Module& module, ir::Function& function, bool training)
        : training(training), builder(function), state(module, builder) {}

    bool training;
    ir::Builder builder;
    ops::StepState state;
    ops::Generator generator{state};
    int64_t nodes_built = 0;
  };

  ir::Value use(NodeResult result);
  /// Null if this graph has no such name.
  ir::Value find(const Field& name);
  Names visible_names() const;

  const Graph& graph_;
  std::shared_ptr<Step> step_;
  Evaluation* outer_ = nullptr;
  bool sees_outer_ = false;
  std::string prefix_;
  std::map<std::string, ir::Value> inputs_;
  std::vector<ir::Values> values_{graph_.nodes.size()};
  Uses uses_{graph_.nodes.size()};
  size_t current_ = graph_.nodes.size();  ///< The node being built, or else the number of nodes.
};

/// What building every node, whether or not an entry needs it, finds out.
struct CheckedGraph {
  std::vector<StateVariable> state;  ///< The parameters and buffers.
  Uses uses;
};

/// Throws UserError at the first bad node.
CheckedGraph check_graph(const Graph& graph);

}  // namespace gradplan::frontend

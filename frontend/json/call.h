#pragma once

#include <functional>
#include <limits>

#include "frontend/json/evaluation.h"

namespace gradplan::frontend {

/// What an operator sees of its node.
class Call {
 public:
  /// Resolves the node's arguments. Throws UserError.
  Call(Evaluation& evaluation, const Node& node);

  const ops::Argument& argument(size_t index) const { return arguments_.at(index); }
  /// An argument that must be a tensor. An optional one that is left out is None.
  ir::Value tensor(size_t index = 0) const;
  ir::Values tensors() const;

  Field operator[](std::string_view key) const { return node_.attributes[key]; }
  /// The value that an attribute names, or None.
  ir::Value value_at(std::string_view key) const;
  std::optional<ops::Argument> argument_at(std::string_view key) const;
  /// The enumerator that an attribute names. `names` are in the enumeration's order.
  template <class Enum>
  Enum choice(std::string_view key, const Names& names, Enum fallback) const {
    return (*this)[key] ? static_cast<Enum>((*this)[key].choice(key, names)) : fallback;
  }
  /// The entry's mode, unless the node sets its own.
  bool training() const { return (*this)["training"].flag(evaluation_.training()); }

  /// The latest value of the layer's state. The layer's first use declares it, and so fixes its type.
  ir::Value state(const std::string& name, const TensorType& type, StateRole role,
                  const Initializer& initializer) const;
  void assign(const std::string& name, ir::Value value) const;

  const Node& node() const { return node_; }
  Evaluation& evaluation() const { return evaluation_; }
  const Location& location() const { return node_.location; }
  const std::string& op_name() const;
  ir::Builder& builder() const { return evaluation_.builder(); }
  ops::Generator& generator() const { return evaluation_.generator(); }

 private:
  Evaluation& evaluation_;
  const Node& node_;
  std::vector<ops::Argument> arguments_;
};

/// How many arguments an operator takes.
struct Arity {
  size_t min = 1;
  size_t max = min;
};

constexpr Arity kOneOrMore{1, std::numeric_limits<size_t>::max()};

/// What an operator gives: one value, or several.
struct Built {
  Built(ir::Value value) : values{value} {}
  Built(ir::Values list) : values(std::move(list)) {}

  ir::Values values;
};

/// How a description spells one operator of frontend/ops.
struct Operator {
  std::string name;
  Arity arity;
  Names attributes;
  std::function<Built(const Call&)> build;
  bool is_layer = false;
  Names results;  ///< Their names, if there are several.
};

/// The operators that own state.
const std::vector<Operator>& layers();
/// The operators that own none.
const std::vector<Operator>& functions();

}  // namespace gradplan::frontend

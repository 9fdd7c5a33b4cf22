#pragma once

#include <map>
#include <tuple>

#include "frontend/aten/call.h"
#include "frontend/ops/indexing.h"

namespace gradplan::aten {

/// What an operator gives, in the schema's order. Auxiliary results may be null, or missing from the end.
struct Results {
  Results(Value value) : values{value} {}
  Results(Values list) : values(std::move(list)) {}
  Results(const ops::Selection& selection) : values{selection.values, selection.indices} {}

  Values values;
};

using Lowering = std::function<Results(const Call&)>;

struct Operator {
  Lowering lower;
  Lowering lower_empty;       ///< If set, serves the calls that take an empty tensor but do not give one.
  bool takes_narrow = false;  ///< Otherwise it gets narrow floats as f32, and its results are rounded once.
};

/// Binds ATen's operators to the operator library. `names` lists overloads, such as "relu add.Tensor".
class OperatorTable {
 public:
  void add(std::string_view names, const Lowering& lower);
  /// For operators that compute in the dtype of their result.
  void add_promoting(std::string_view names, const Lowering& lower);
  /// The operators that `add_some` adds move, multiply or compare narrow floats in their own type.
  void taking_narrow(void (*add_some)(OperatorTable&));
  void if_empty(std::string_view names, const Lowering& lower);

  /// These call `function` with the arguments of the given names.
  template <class Function, class... Names>
  void bind(std::string_view names, Function* function, Names... arguments) {
    add(names, calling(function, arguments...));
  }
  template <class Function, class... Names>
  void bind_promoting(std::string_view names, Function* function, Names... arguments) {
    add_promoting(names, calling(function, arguments...));
  }

  const std::map<std::string, Operator, std::less<>>& operators() const { return operators_; }

 private:
  template <class Result, class... Parameters, class... Names>
  static Lowering calling(Result (*function)(Parameters...), Names... names) {
    // The braces fix the order of evaluation, and so of the ops.
    return [=](const Call& call) {
      return std::apply(
          function, std::tuple<std::decay_t<Parameters>...>{call.get<std::decay_t<Parameters>>(names)...});
    };
  }

  std::map<std::string, Operator, std::less<>> operators_;
  bool takes_narrow_ = false;
};

const OperatorTable& operator_table();

/// The result is this number everywhere.
Lowering filled_with(double value);
/// The result is the argument `self`.
Value unchanged(const Call& call);

// Each is in the file of its name.
void add_creation(OperatorTable& table);
void add_elementwise(OperatorTable& table);
void add_indexing(OperatorTable& table);
void add_layers(OperatorTable& table);
void add_reductions(OperatorTable& table);
void add_shapes(OperatorTable& table);

}  // namespace gradplan::aten

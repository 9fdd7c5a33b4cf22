#pragma once

#include <optional>

#include "frontend/aten/scope.h"
#include "frontend/ops/ops.h"
#include "frontend/ops/random.h"

namespace gradplan::aten {

using ir::Ints;
using ir::Reals;
using ir::Value;
using ir::Values;

/// One use of an operator: its arguments under their names in the schema, and the type of its first result.
class Call {
 public:
  Call(std::string_view op, const Json& arguments, const Scope& scope, ops::Generator& generator)
      : op_(op), arguments_(arguments), scope_(scope), generator_(generator) {}

  /// The argument as one of the types listed below. None gives a null Value or an empty list. Throws
  /// UserError for an empty tensor, and for a run-time value where a constant is needed.
  template <class T>
  T get(const char* name) const;
  template <class T>
  std::optional<T> optional(const char* name) const {
    return has(name) ? std::optional(get<T>(name)) : std::nullopt;
  }

  /// Whether the schema has the argument, and it is not None.
  bool has(const char* name) const;
  Value tensor(const char* name) const;
  Value self() const { return tensor("self"); }
  /// A tensor or a number.
  ops::Argument operand(const char* name) const;
  int64_t integer(const char* name) const;
  double real(const char* name) const;
  bool flag(const char* name) const;
  Ints ints(const char* name) const;
  std::string text(const char* name) const;
  /// The type of a tensor, which may be empty.
  const TensorType& type_of(const char* name) const;
  /// The tensors of a list that have elements.
  Values nonempty(const char* name) const;
  bool has_empty_tensor() const;
  /// Whether it has tensors of more than one of f32, bf16 and f16.
  bool mixes_floats() const;

  /// The same call, whose tensors are converted to the result's dtype if that is a float, or for a
  /// narrow one to f32.
  Call promoted() const;

  ir::Builder& builder() const { return scope_.builder(); }
  ops::Generator& generator() const { return generator_; }

  /// Throws a UserError that names the operator.
  [[noreturn]] void refuse(std::string_view reason) const;

  TensorType result;    ///< Unset in a chain of views.
  bool widens = false;  ///< Narrow floats arrive as f32.
  Value viewed;         ///< In a chain of views, stands for the first argument.

 private:
  const Json& argument(const char* name) const;
  Value tensor_in(const Json& json, const char* name) const;
  ops::Argument constant_in(const Json& json, const char* name) const;

  std::string_view op_;
  const Json& arguments_;
  const Scope& scope_;
  ops::Generator& generator_;
  bool promotes_ = false;
};

template <>
Value Call::get(const char* name) const;
template <>
Values Call::get(const char* name) const;
template <>
ops::Argument Call::get(const char* name) const;
template <>
ops::Arguments Call::get(const char* name) const;
template <>
std::optional<ops::Argument> Call::get(const char* name) const;
template <>
int64_t Call::get(const char* name) const;
template <>
double Call::get(const char* name) const;
template <>
bool Call::get(const char* name) const;
template <>
Ints Call::get(const char* name) const;
template <>
Reals Call::get(const char* name) const;
template <>
std::string Call::get(const char* name) const;
/// The dims of that name and `keepdim`, either of which the schema may lack.
template <>
ops::Dims Call::get(const char* name) const;
template <>
ops::Reduction Call::get(const char* name) const;

}  // namespace gradplan::aten

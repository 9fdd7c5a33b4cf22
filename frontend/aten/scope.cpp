#include "frontend/aten/scope.h"

#include <nlohmann/json.hpp>

namespace gradplan::aten {

TensorType declared_type(const Json& declaration) {
  const auto& name = declaration.at("dtype").get_ref<const std::string&>();
  const std::optional<DType> dtype = parse_dtype(name);
  internal_check(dtype.has_value(), "the trace has the unknown dtype '{}'", name);
  return {*dtype, declaration.at("shape").get<Shape>()};
}

void Scope::define(const Json& declaration, ir::Value value) {
  const int64_t number = declaration.at("v");
  const bool is_new = tensors_.try_emplace(number, Tensor{declared_type(declaration), value}).second;
  internal_check(is_new, "the trace defines value {} twice", number);
}

void Scope::replace(const Json& reference, ir::Value value) { tensors_.at(reference.at("v")).value = value; }

ir::Value Scope::value(const Json& reference) const {
  const Tensor& tensor = find(reference);
  user_check(tensor.value || is_empty(tensor.type), builder_.location,
             "this uses an auxiliary result ({}) of an earlier operator, which gradplan does not compute",
             to_string(tensor.type));
  return tensor.value;
}

const Scope::Tensor& Scope::find(const Json& reference) const {
  const int64_t number = reference.at("v");
  const auto found = tensors_.find(number);
  internal_check(found != tensors_.end(), "the trace uses value {} before defining it", number);
  return found->second;
}

}  // namespace gradplan::aten

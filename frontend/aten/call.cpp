#include "frontend/aten/call.h"

#include <array>
#include <nlohmann/json.hpp>

#include "ir/ops.h"

namespace gradplan::aten {
namespace {

bool is_reference(const Json& json) { return json.is_object() && json.contains("v"); }

/// Whether `holds` for any tensor among these arguments.
template <class Predicate>
bool any_tensor(const Json& arguments, const Predicate& holds) {
  return std::ranges::any_of(arguments, [&](const Json& json) {
    return json.is_array() ? any_tensor(json, holds) : is_reference(json) && holds(json);
  });
}

ops::Argument number_in(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<int64_t>();
  return json.is_object() ? std::stod(json.at("float").get<std::string>()) : json.get<double>();
}

/// A list may be None, or one number that stands for a list.
template <class T, class Read>
std::vector<T> list_in(const Json& json, const Read& read) {
  if (json.is_null()) return {};
  if (!json.is_array()) return {read(json)};
  std::vector<T> list;
  list.reserve(json.size());
  for (const Json& element : json) list.push_back(read(element));
  return list;
}

}  // namespace

void Call::refuse(std::string_view reason) const { user_error(builder().location, "{}: {}", op_, reason); }

const Json& Call::argument(const char* name) const {
  const auto found = arguments_.find(name);
  internal_check(found != arguments_.end(), "the trace gives {} no argument '{}'", op_, name);
  return *found;
}

bool Call::has(const char* name) const {
  const auto found = arguments_.find(name);
  return found != arguments_.end() && !found->is_null();
}

Value Call::tensor_in(const Json& json, const char* name) const {
  if (json.is_null()) return {};
  Value value;
  if (is_reference(json)) {
    value = scope_.value(json);
    if (!value) refuse(fmt::format("'{}' is the empty tensor {}", name, to_string(scope_.type(json))));
  } else if (const ops::Argument number = number_in(json); is_float(number.dtype)) {
    value = ir::constant(builder(), {DType::f64, {}}, number.real);
  } else {
    value = ir::constant(builder(), {number.dtype, {}}, ir::Scalar{.integer = number.integer});
  }
  // A number, such as a learning rate, keeps its bits beside a narrow tensor.
  if (promotes_)
    value = ir::convert(value, is_narrow(result.dtype) && value.rank() == 0 ? DType::f32 : result.dtype);
  return is_narrow(value.dtype()) && widens ? ir::convert(value, DType::f32) : value;
}

ops::Argument Call::constant_in(const Json& json, const char* name) const {
  if (!is_reference(json)) return number_in(json);
  const Value value = scope_.value(json);
  const std::optional<ir::Scalar> known = value ? ir::constant_value(value) : std::nullopt;
  if (!known) refuse(fmt::format("'{}' must be a constant, but is only known when the step runs", name));
  return is_float(value.dtype()) ? ops::Argument(known->real) : ops::Argument(known->integer);
}

template <>
Value Call::get(const char* name) const {
  return viewed && !arguments_.contains(name) ? viewed : tensor_in(argument(name), name);
}

template <>
Values Call::get(const char* name) const {
  return list_in<Value>(argument(name), [&](const Json& json) { return tensor_in(json, name); });
}

// Operators need a tensor among their operands, and PyTorch does not.
template <>
ops::Argument Call::get(const char* name) const {
  return any_tensor(arguments_, [](const Json&) { return true; }) ? operand(name) : tensor(name);
}

template <>
ops::Arguments Call::get(const char* name) const {
  return list_in<ops::Argument>(argument(name), [&](const Json& json) { return constant_in(json, name); });
}

template <>
std::optional<ops::Argument> Call::get(const char* name) const {
  return optional<ops::Argument>(name);
}

template <>
int64_t Call::get(const char* name) const {
  return constant_in(argument(name), name).integer;
}

template <>
double Call::get(const char* name) const {
  return constant_in(argument(name), name).real;
}

template <>
bool Call::get(const char* name) const {
  return has(name) && get<int64_t>(name) != 0;
}

template <>
Ints Call::get(const char* name) const {
  return list_in<int64_t>(argument(name), [&](const Json& json) { return constant_in(json, name).integer; });
}

template <>
Reals Call::get(const char* name) const {
  return list_in<double>(argument(name), [&](const Json& json) { return constant_in(json, name).real; });
}

template <>
std::string Call::get(const char* name) const {
  return argument(name);
}

template <>
ops::Dims Call::get(const char* name) const {
  return {.dim = has(name) ? ints(name) : Ints{}, .keepdim = flag("keepdim")};
}

template <>
ops::Reduction Call::get(const char* name) const {
  const int64_t code = integer(name);
  return code == 0 ? ops::Reduction::none : code == 1 ? ops::Reduction::mean : ops::Reduction::sum;
}

Value Call::tensor(const char* name) const { return get<Value>(name); }
int64_t Call::integer(const char* name) const { return get<int64_t>(name); }
double Call::real(const char* name) const { return get<double>(name); }
bool Call::flag(const char* name) const { return get<bool>(name); }
Ints Call::ints(const char* name) const { return get<Ints>(name); }
std::string Call::text(const char* name) const { return get<std::string>(name); }

ops::Argument Call::operand(const char* name) const {
  const Json& json = argument(name);
  return is_reference(json) ? tensor_in(json, name) : number_in(json);
}

const TensorType& Call::type_of(const char* name) const { return scope_.type(argument(name)); }

Values Call::nonempty(const char* name) const {
  Values values;
  for (const Json& json : argument(name)) {
    if (!is_empty(scope_.type(json))) values.push_back(tensor_in(json, name));
  }
  return values;
}

bool Call::has_empty_tensor() const {
  return any_tensor(arguments_, [&](const Json& json) { return is_empty(scope_.type(json)); });
}

bool Call::mixes_floats() const {
  return std::ranges::count_if(std::array{DType::f32, DType::bf16, DType::f16}, [&](DType dtype) {
           return any_tensor(arguments_, [&](const Json& json) { return scope_.type(json).dtype == dtype; });
         }) > 1;
}

Call Call::promoted() const {
  Call call = *this;
  call.promotes_ = is_float(result.dtype);
  return call;
}

}  // namespace gradplan::aten

// Arithmetic, comparisons and activations.

#include "frontend/aten/operators.h"
#include "frontend/ops/activations.h"
#include "frontend/ops/math.h"

namespace gradplan::aten {
namespace {

using Unary = Value (*)(Value);
using Binary = Value (*)(const ops::Argument&, const ops::Argument&);
template <class Function>
using Named = std::initializer_list<std::pair<const char*, Function>>;

Value divide(const Call& call) {
  const std::string mode = call.optional<std::string>("rounding_mode").value_or("");
  const Binary function = mode == "floor"   ? ops::floor_divide
                          : mode == "trunc" ? ops::trunc_divide
                                            : ops::div;
  const auto dividend = call.get<ops::Argument>("self");
  return function(dividend, call.operand("other"));
}

Value clamp(const Call& call) {
  const Value x = call.self();
  const auto min = call.optional<ops::Argument>("min");
  return ops::clamp(x, min, call.optional<ops::Argument>("max"));
}

void add_arithmetic(OperatorTable& table) {
  table.bind_promoting("add.Tensor add.Scalar", ops::add, "self", "other", "alpha");
  table.bind_promoting("sub.Tensor sub.Scalar", ops::sub, "self", "other", "alpha");
  table.bind_promoting("rsub.Tensor rsub.Scalar", ops::sub, "other", "self", "alpha");
  table.add_promoting("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", divide);
  table.bind_promoting("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", ops::pow, "self", "exponent");
  table.bind_promoting("lerp.Scalar lerp.Tensor", ops::lerp, "self", "end", "weight");
  table.bind_promoting("addcmul", ops::addcmul, "self", "tensor1", "tensor2", "value");
  table.bind_promoting("addcdiv", ops::addcdiv, "self", "tensor1", "tensor2", "value");
  table.add_promoting("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor", clamp);
  for (const auto& [names, function] : Named<Binary>{
           {"mul.Tensor mul.Scalar", ops::mul},
           {"floor_divide floor_divide.Scalar", ops::floor_divide},
           {"remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", ops::remainder},
           {"fmod.Tensor fmod.Scalar", ops::fmod},
           {"maximum max.other", ops::maximum},
           {"minimum min.other", ops::minimum},
           {"fmax", ops::fmax},
           {"fmin", ops::fmin},
           {"copysign.Tensor copysign.Scalar", ops::copysign},
           {"hypot", ops::hypot},
           {"atan2", ops::atan2},
           {"logaddexp", ops::logaddexp},
           {"logaddexp2", ops::logaddexp2},
           {"xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", ops::xlogy},
           {"special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar", ops::xlog1py},
       }) {
    table.bind_promoting(names, function, "self", "other");
  }
}

void add_functions(OperatorTable& table) {
  for (const auto& [names, function] : Named<Unary>{
           {"neg", ops::neg},         {"abs", ops::abs},
           {"sign sgn", ops::sign},   {"floor", ops::floor},
           {"ceil", ops::ceil},       {"trunc", ops::trunc},
           {"round", ops::round},     {"frac", ops::frac},
           {"square", ops::square},   {"reciprocal", ops::reciprocal},
           {"sqrt", ops::sqrt},       {"rsqrt", ops::rsqrt},
           {"exp", ops::exp},         {"exp2", ops::exp2},
           {"expm1", ops::expm1},     {"log", ops::log},
           {"log2", ops::log2},       {"log10", ops::log10},
           {"log1p", ops::log1p},     {"sin", ops::sin},
           {"cos", ops::cos},         {"tan", ops::tan},
           {"asin", ops::asin},       {"acos", ops::acos},
           {"atan", ops::atan},       {"sinh", ops::sinh},
           {"cosh", ops::cosh},       {"tanh", ops::tanh},
           {"asinh", ops::asinh},     {"acosh", ops::acosh},
           {"atanh", ops::atanh},     {"sinc", ops::sinc},
           {"erf", ops::erf},         {"erfc", ops::erfc},
           {"erfinv", ops::erfinv},   {"lgamma", ops::lgamma},
           {"digamma", ops::digamma},
       }) {
    table.bind_promoting(names, function, "self");
  }
  table.bind_promoting("polygamma", ops::polygamma, "n", "self");
  table.bind_promoting("round.decimals", ops::round_to_decimals, "self", "decimals");
  table.add_promoting("logit",
                      [](const Call& call) { return ops::logit(call.self(), call.optional<double>("eps")); });
  table.add("nan_to_num", [](const Call& call) {
    // The largest finite number depends on the type.
    return ops::nan_to_num(ops::to(call.self(), call.result.dtype), call.optional<double>("nan").value_or(0),
                           call.optional<double>("posinf"), call.optional<double>("neginf"));
  });
}

void add_comparisons(OperatorTable& table) {
  for (const auto& [names, function] : Named<Binary>{
           {"eq.Tensor eq.Scalar", ops::eq},
           {"ne.Tensor ne.Scalar", ops::ne},
           {"lt.Tensor lt.Scalar", ops::lt},
           {"le.Tensor le.Scalar", ops::le},
           {"gt.Tensor gt.Scalar", ops::gt},
           {"ge.Tensor ge.Scalar", ops::ge},
       }) {
    table.bind(names, function, "self", "other");
  }
}

void add_logic(OperatorTable& table) {
  for (const auto& [names, function] : Named<Binary>{
           {"logical_and", ops::logical_and},
           {"logical_or", ops::logical_or},
           {"logical_xor", ops::logical_xor},
           {"bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor __and__.Tensor __and__.Scalar",
            ops::bitwise_and},
           {"bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor __or__.Tensor __or__.Scalar",
            ops::bitwise_or},
           {"bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor __xor__.Tensor __xor__.Scalar",
            ops::bitwise_xor},
           {"bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor "
            "__lshift__.Tensor __lshift__.Scalar",
            ops::bitwise_left_shift},
           {"bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_right_shift.Scalar_Tensor "
            "__rshift__.Tensor __rshift__.Scalar",
            ops::bitwise_right_shift},
       }) {
    table.bind(names, function, "self", "other");
  }
  for (const auto& [names, function] : Named<Unary>{
           {"logical_not", ops::logical_not},
           {"bitwise_not", ops::bitwise_not},
           {"isnan", ops::isnan},
           {"isinf", ops::isinf},
           {"isfinite", ops::isfinite},
           {"signbit", ops::signbit},
       }) {
    table.bind(names, function, "self");
  }
  table.add("where.self where.ScalarSelf where.ScalarOther where.Scalar", [](const Call& call) {
    const Call promoted = call.promoted();
    const Value condition = ops::to(call.tensor("condition"), DType::boolean);
    const auto choice = [&](const char* name) { return ops::to(promoted.tensor(name), call.result.dtype); };
    const Value if_true = choice("self");
    return ops::where(condition, if_true, choice("other"));
  });
  table.bind("masked_fill.Scalar masked_fill.Tensor", ops::masked_fill, "self", "mask", "value");
}

void add_activations(OperatorTable& table) {
  for (const auto& [names, function] : Named<Unary>{
           {"relu", ops::relu},
           {"relu6", ops::relu6},
           {"selu", ops::selu},
           {"silu", ops::silu},
           {"mish", ops::mish},
           {"sigmoid", ops::sigmoid},
           {"log_sigmoid log_sigmoid_forward", ops::log_sigmoid},
           {"hardsigmoid", ops::hardsigmoid},
           {"hardswish", ops::hardswish},
       }) {
    table.bind_promoting(names, function, "self");
  }
  table.bind("leaky_relu", ops::leaky_relu, "self", "negative_slope");
  table.bind("prelu", ops::prelu, "self", "weight");
  table.bind("elu", ops::scaled_elu, "self", "alpha", "scale", "input_scale");
  table.bind("celu", ops::celu, "self", "alpha");
  table.bind("softplus", ops::softplus, "self", "beta", "threshold");
  table.bind("hardtanh", ops::hardtanh, "self", "min_val", "max_val");
  table.bind("hardshrink", ops::hardshrink, "self", "lambd");
  table.bind("softshrink", ops::softshrink, "self", "lambd");
  table.bind("threshold", ops::threshold, "self", "threshold", "value");
  table.bind("glu", ops::glu, "self", "dim");
  table.add("gelu", [](const Call& call) {
    const bool tanh = call.text("approximate") == "tanh";
    return ops::gelu(call.self(), tanh ? ops::GeluApproximation::tanh : ops::GeluApproximation::none);
  });
  table.bind_promoting("softmax.int _softmax", ops::softmax, "self", "dim");
  table.bind_promoting("log_softmax.int _log_softmax", ops::log_softmax, "self", "dim");
  table.bind_promoting("_safe_softmax", ops::safe_softmax, "self", "dim");
}

}  // namespace

void add_elementwise(OperatorTable& table) {
  add_arithmetic(table);
  add_functions(table);
  table.taking_narrow(add_comparisons);
  add_logic(table);
  add_activations(table);
}

}  // namespace gradplan::aten

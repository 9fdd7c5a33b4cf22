// Operators that make tensors, at random or not. The trace states the type of what they make.

#include "frontend/ops/creation.h"
#include "frontend/aten/operators.h"
#include "frontend/ops/arguments.h"

namespace gradplan::aten {
namespace {

Lowering filled_from(const char* name) {
  return
      [name](const Call& call) { return ops::materialize(call.builder(), call.operand(name), call.result); };
}

ops::Argument operand_or(const Call& call, const char* name, int64_t otherwise) {
  return call.has(name) ? call.operand(name) : otherwise;
}

Value arange(const Call& call) {
  const ops::Argument start = operand_or(call, "start", 0);
  return ops::arange(call.builder(), call.result, start, operand_or(call, "step", 1));
}

/// For a result of integers, the bounds are truncated first.
Value linspace(const Call& call, DType dtype) {
  const auto bound = [&](const char* name) {
    return ops::materialize(call.builder(), call.operand(name),
                            {is_float(call.result.dtype) ? dtype : DType::i64, {}});
  };
  const Value start = bound("start");
  return ops::linspace(call.builder(), {dtype, call.result.shape}, start, bound("end"));
}

/// For a distribution with two parameters of these names.
Lowering drawing(decltype(ops::normal)* function, const char* first, const char* second) {
  return [=](const Call& call) {
    const ops::Argument parameter = call.operand(first);
    return function(call.generator(), call.result, parameter, call.operand(second));
  };
}

Lowering randint(const char* low, const char* high) {
  return [=](const Call& call) {
    if (!call.has(high)) call.refuse("needs an upper bound");
    return ops::randint(call.generator(), call.result, call.optional<int64_t>(low).value_or(0),
                        call.integer(high));
  };
}

Lowering bernoulli(const char* probability) {
  return [probability](const Call& call) {
    return ops::bernoulli(call.generator(), call.result.shape, call.operand(probability));
  };
}

Lowering dropout(Value (*function)(ops::Generator&, Value, double, bool)) {
  return [function](const Call& call) {
    return function(call.generator(), call.tensor("input"), call.real("p"), call.flag("train"));
  };
}

Values native_dropout(const Call& call) {
  const Value x = call.tensor("input");
  const bool training = !call.has("train") || call.flag("train");
  const Value factor = ops::dropout(call.generator(), ir::full_like(x, 1), call.real("p"), training);
  return {ops::mul(x, factor), ops::ne(factor, 0.0)};
}

Value rrelu(const Call& call) {
  return ops::rrelu(call.generator(), call.self(), call.real("lower"), call.real("upper"),
                    call.flag("training"));
}

void add_constants(OperatorTable& table) {
  table.add(
      "zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty empty_strided "
      "new_empty_strided empty_permuted _efficientzerotensor",
      filled_with(0));
  table.add("ones ones_like new_ones", filled_with(1));
  table.add("full full_like new_full", filled_from("fill_value"));
  table.add("fill.Scalar fill.Tensor", filled_from("value"));
  table.add("scalar_tensor", filled_from("s"));
  table.add("arange arange.start arange.start_step", arange);
  table.add("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor",
            [](const Call& call) { return linspace(call, call.result.dtype); });
  table.add("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor",
            [](const Call& call) { return ops::pow(call.real("base"), linspace(call, DType::f64)); });
  table.add("eye eye.m", [](const Call& call) { return ops::eye(call.builder(), call.result); });
}

void add_random(OperatorTable& table) {
  table.add("rand rand.generator rand_like rand_like.generator",
            [](const Call& call) { return call.generator().rand(call.result); });
  table.add("randn randn.generator randn_like randn_like.generator",
            [](const Call& call) { return call.generator().randn(call.result); });
  table.add(
      "normal_functional normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float",
      drawing(ops::normal, "mean", "std"));
  table.add("log_normal", drawing(ops::log_normal, "mean", "std"));
  table.add("uniform", drawing(ops::uniform, "from", "to"));
  table.add("cauchy", drawing(ops::cauchy, "median", "sigma"));
  table.add("geometric", [](const Call& call) {
    return ops::geometric(call.generator(), call.result, call.operand("p"));
  });
  table.add("exponential", [](const Call& call) {
    return ops::exponential(call.generator(), call.result, call.operand("lambd"));
  });
  table.add(
      "randint randint.generator randint.low randint.low_generator randint_like randint_like.generator "
      "randint_like.low_dtype randint_like.low_generator_dtype",
      randint("low", "high"));
  table.add("random.from random.to", randint("from", "to"));
  table.add("randperm randperm.generator",
            [](const Call& call) { return ops::randperm(call.generator(), call.integer("n")); });
  table.add("bernoulli", bernoulli("self"));
  table.add("bernoulli.p bernoulli.Tensor", bernoulli("p"));
  table.add("multinomial", [](const Call& call) {
    return ops::multinomial(call.generator(), call.self(), call.integer("num_samples"),
                            call.flag("replacement"));
  });
  table.add("dropout", dropout(ops::dropout));
  table.add("feature_dropout", dropout(ops::feature_dropout));
  table.add("alpha_dropout", dropout(ops::alpha_dropout));
  table.add("feature_alpha_dropout", dropout(ops::feature_alpha_dropout));
  table.add("native_dropout", native_dropout);
  table.add("rrelu", rrelu);
}

}  // namespace

void add_creation(OperatorTable& table) {
  add_constants(table);
  add_random(table);
}

}  // namespace gradplan::aten

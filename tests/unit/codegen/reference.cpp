#include "tests/unit/codegen/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/indexing.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "ir/text/text.h"
#include "passes/autodiff/differentiate.h"
#include "support/random.h"

namespace gradplan::test {
namespace {

using namespace ir;

constexpr double kF32Bound = 1e-4;
constexpr double kF64Bound = 1e-12;
// A few units in the last place.
constexpr double kF32Noise = 4e-7;
constexpr double kF64Noise = 1e-15;
// A tensor is ill-conditioned if noise uses up this share of the bound in any trial.
constexpr double kNoiseShare = 0.1;
constexpr int64_t kTrials = 2;

double noise_factor(DType dtype, Random& random) {
  return 1 + (2 * random.uniform() - 1) * (dtype == DType::f32 ? kF32Noise : kF64Noise);
}

/// Equal elements stay equal, as they do under rounding.
Tensor add_noise(const Op& op, Tensors operands) {
  Tensor noisy = *operands[0];
  const bool is_f32 = op.type().dtype == DType::f32;
  const auto salt = static_cast<uint64_t>(op.attributes.integer("salt"));
  for (Scalar& element : noisy.elements) {
    Random random(std::bit_cast<uint64_t>(element.real) + salt, "");
    element.real *= noise_factor(op.type().dtype, random);
    if (is_f32) element.real = static_cast<float>(element.real);
  }
  return noisy;
}

const OpDef kNoise{.name = "noise",
                   .attributes = {{"salt", AttributeKind::integer}},
                   .infer = [](const Op& op) { return Types{op.operands[0].type()}; },
                   .evaluate = add_noise};

bool is_exact(const Op& op) {
  const auto exact = {&kConstant,  &kIota,         &kNeg,        &kAbs,        &kSign,
                      &kFloor,     &kMaximum,      &kMinimum,    &kSelect,     &kReduceMax,
                      &kReduceMin, &kStopGradient, &kScatterSet, &kScatterMax, &kScatterMin};
  if (!op.regions.empty() || op.is(kArgument)) return true;
  if (op.results.empty() || !is_float(op.type().dtype) || op.def->kind == OpKind::movement) return true;
  if (op.is(kConvert)) return !is_float(op.operands[0].dtype());
  return std::ranges::any_of(exact, [&](const OpDef* def) { return op.is(*def); });
}

void expand_composites(Function& function) {
  Rewriter rewriter(function);
  rewriter.builder().folder = [](const Op& op) {
    return op.def->body ? std::optional(op.def->body(op, op.operands)) : std::nullopt;
  };
  for (const auto& old : rewriter.old_body()) rewriter.rewrite(*old);
}

/// A row can take one element several times. Terms that cancel exactly here may leave a rest in a target.
Value noisy_resample(const Op& op, Value x, Random& random) {
  const Attributes& given = op.attributes;
  ResampleTable table{given.ints("starts"), given.ints("indices"), given.reals("weights")};
  for (double& weight : table.weights) weight *= noise_factor(x.dtype(), random);
  return resample(x, given.integer("axis"), table);
}

/// Disturbs the data and every result that a target would round.
void inject_noise(Function& function, Random& random) {
  expand_composites(function);
  rewrite(function, [&](Rewriter& rewriter, const Op& old, const Values& operands) -> std::optional<Values> {
    if (is_exact(old)) return std::nullopt;
    const Value result = old.is(kResample) ? noisy_resample(old, operands[0], random)
                                           : rewriter.builder().add_like(old, operands)[0];
    return Values{apply(kNoise, {result}, {{"salt", static_cast<int64_t>(random.bits())}})};
  });
}

Tensor draw(const TensorType& type, Random& random) {
  return generate(type, [&](const Ints&) {
    if (type.dtype == DType::f32) return Scalar{.real = static_cast<float>(random.normal())};
    if (type.dtype == DType::f64) return Scalar{.real = random.normal()};
    return make_scalar(type.dtype, static_cast<int64_t>(random.below(type.dtype == DType::boolean ? 2 : 8)));
  });
}

Outcome call(const Function& function, const NamedTensors& inputs, NamedTensors state) {
  Outcome outcome;
  try {
    outcome.tensors = interpret(function, inputs, state);
  } catch (const UserError& error) {
    const std::string message = error.what();
    const size_t end = message.find(" is out of range");
    if (end == std::string::npos) throw;
    const size_t begin = message.rfind(": ", end) + 2;
    outcome.failure = message.substr(begin, message.find(':', end) - begin);
  }
  outcome.tensors.merge(state);
  return outcome;
}

Module differentiated(const std::string& text) {
  Module module = parse(text, "test.gpir");
  passes::differentiate(module);
  return module;
}

}  // namespace

Reference run_reference(const std::string& text, uint64_t seed) {
  const Module module = differentiated(text);
  const Function& function = *module.functions.front();
  Random random(seed, "data");
  Reference reference{.bound = kF64Bound};
  for (const StateVariable& variable : module.state)
    reference.state[variable.name] = draw(variable.type, random);
  for (const Op* op : all_ops(function.body)) {
    if (op->is(kInput)) reference.inputs[op->attributes.text("name")] = draw(op->type(), random);
    if (!op->results.empty() && op->type().dtype == DType::f32) reference.bound = kF32Bound;
  }
  reference.outcome = call(function, reference.inputs, reference.state);
  return reference;
}

std::set<std::string> find_ill_conditioned(const std::string& text, const Reference& reference) {
  Random random(0, "noise");
  std::set<std::string> names;
  for (int64_t trial = 0; trial < kTrials; ++trial) {
    const Module disturbed = differentiated(text);
    inject_noise(*disturbed.functions.front(), random);
    const Outcome noisy = call(*disturbed.functions.front(), reference.inputs, reference.state);
    for (const auto& [name, tensor] : reference.outcome.tensors) {
      if (!find_mismatch(noisy.tensors.at(name), tensor, reference.bound * kNoiseShare).empty())
        names.insert(name);
    }
  }
  return names;
}

std::string find_mismatch(const Tensor& actual, const Tensor& expected, double bound) {
  if (actual.type != expected.type) return "it has the type " + to_string(actual.type);
  double largest = 0;
  for (const Scalar& element : expected.elements) largest = std::max(largest, std::abs(element.real));
  for (size_t i = 0; i < expected.elements.size(); ++i) {
    const Scalar got = actual.elements[i];
    const Scalar wanted = expected.elements[i];
    if (got.integer != wanted.integer)
      return fmt::format("element {} is {}, not {}", i, got.integer, wanted.integer);
    const bool is_close = std::abs(got.real - wanted.real) <= bound * largest;
    if (!is_close)
      return fmt::format("element {} is {}, not {} (the largest is {})", i, got.real, wanted.real, largest);
  }
  return "";
}

}  // namespace gradplan::test

// Every derivative rule against finite differences, to third order.
//
// For an op r(x), f0 = sum(sin(r / 2 + phase)), and f[n] = <grad f[n-1], v[n]> for a random direction v[n].
// So f[n] must be the slope of f[n-1] along v[n]. The sine keeps that from being zero when the op is linear.

#include <set>

#include "codegen/cpu/machine.h"
#include "ir/axes.h"
#include "passes/autodiff/differentiate.h"
#include "passes/pipeline.h"
#include "tests/unit/ir/derivative_cases.h"
#include "tests/unit/ir/tensors.h"

namespace gradplan::ir {
namespace {

constexpr int kOrder = 3;
constexpr double kStep = 1e-5;
constexpr double kTolerance = 1e-6;
// A smaller derivative would agree with anything.
constexpr double kSmallest = 1e-4;

using Names = std::vector<std::string>;

Op& subject(const Module& module) { return *module.functions[0]->body.back(); }
std::string direction_name(int order, const std::string& input) {
  return fmt::format("v{}.{}", order, input);
}
double value_of(const NamedTensors& outputs, int order) {
  return outputs.at(std::to_string(order)).elements[0].real;
}

void accumulate(Value& total, Value x) {
  const Value sum = reduce_sum(convert(x, DType::f64), axis_range(0, x.rank()));
  total = total ? total + sum : sum;
}

/// Adds the outputs f0 to f3, which differentiate by the inputs named in `varied`.
void add_derivatives(Module& module, const Names& varied) {
  const Values results = subject(module).all_results();
  Values inputs;
  for (const auto& op : module.functions[0]->body) {
    if (op->is(kInput) && contains(varied, op->result()->name)) inputs.push_back(op->result());
  }
  Builder builder(*module.functions[0]);
  Value f;
  for (const Value r : results) {
    if (is_float(r.dtype())) accumulate(f, sin(r * 0.5 + input(builder, "phase." + r->name, r.type())));
  }
  output("0", f);
  for (int order = 1; order <= kOrder; ++order) {
    const Values gradients = grad({f}, inputs, {full_like(f, 1)});
    f = {};
    for (const Value x : inputs) {
      const Value direction = input(builder, direction_name(order, x->name), x.type());
      accumulate(f, gradients[position_of(inputs, x)] * direction);
    }
    output(std::to_string(order), f);
  }
}

/// An op with its derivatives, and a point to take them at.
class Probe {
 public:
  Probe(const DerivativeCase& each, Names varied, const OpDef* replacement = nullptr)
      : module(parse_function(each.inputs, each.op)), varied_(std::move(varied)) {
    if (replacement != nullptr) subject(module).def = replacement;
    std::mt19937_64 random(1);
    const NamedTensors operands = random_inputs(*module.functions[0], random, each.low, each.high);
    add_derivatives(module, varied_);
    passes::differentiate(module);
    // A direction can be nearly level by chance.
    for (int attempt = 0; attempt == 0 || (attempt < 4 && smallest_derivative() < kSmallest); ++attempt) {
      point = operands;
      point.merge(random_inputs(*module.functions[0], random));
    }
  }

  double smallest_derivative() const {
    const NamedTensors exact = run(module, point);
    double smallest = HUGE_VAL;
    for (int order = 1; order <= kOrder; ++order)
      smallest = std::min(smallest, std::abs(value_of(exact, order)));
    return smallest;
  }

  double finite_difference(int order) const {
    return (moved(order, kStep) - moved(order, -kStep)) / (2 * kStep);
  }

  /// The lowest order at which the rules disagree with finite differences, or 0.
  int first_wrong_order() const {
    const NamedTensors exact = run(module, point);
    for (int order = 1; order <= kOrder; ++order) {
      const double slope = finite_difference(order);
      const bool agrees = std::abs(value_of(exact, order) - slope) <= kTolerance * std::abs(slope) + 1e-9;
      if (!agrees) return order;
    }
    return 0;
  }

  Module module;
  NamedTensors point;

 private:
  double moved(int order, double distance) const {
    NamedTensors inputs = point;
    for (const std::string& name : varied_) {
      const std::vector<Scalar>& direction = point.at(direction_name(order, name)).elements;
      for (size_t i = 0; i < direction.size(); ++i)
        inputs[name].elements[i].real += distance * direction[i].real;
    }
    return value_of(run(module, inputs), order - 1);
  }

  Names varied_;
};

/// Each float input alone, so that the other tangents are null, then all of them, for the mixed derivatives.
std::vector<Names> choices_of_inputs(const DerivativeCase& each) {
  std::vector<Names> choices;
  Names all;
  const Module module = parse_function(each.inputs, each.op);
  for (const auto& op : module.functions[0]->body) {
    if (!op->is(kInput) || !is_float(op->type().dtype)) continue;
    choices.push_back({op->result()->name});
    all.push_back(op->result()->name);
  }
  if (all.size() > 1) choices.push_back(all);
  return choices;
}

void for_each_probe(const std::function<void(Probe&)>& visit) {
  for (const DerivativeCase& each : derivative_cases()) {
    for (const Names& varied : choices_of_inputs(each)) {
      SCOPED_TRACE(fmt::format("({}) {}, by {}", each.inputs, each.op, testing::PrintToString(varied)));
      Probe probe(each, varied);
      visit(probe);
    }
  }
}

TEST(Derivatives, AgreeWithFiniteDifferences) {
  for_each_probe([](const Probe& probe) { EXPECT_EQ(probe.first_wrong_order(), 0); });
}

TEST(Derivatives, AreNotTriviallyZero) {
  for_each_probe([](const Probe& probe) { EXPECT_GE(probe.smallest_derivative(), kSmallest); });
}

TEST(Derivatives, SurviveThePipeline) {
  for_each_probe([](Probe& probe) {
    const NamedTensors expected = run(probe.module, probe.point);
    passes::Settings settings(codegen::cpu::kTraits);
    settings.options.replicas = replicas_of(probe.module);
    passes::run_pipeline(probe.module, settings);
    expect_near(run(probe.module, probe.point), expected, 1e-11);
  });
}

TEST(Derivatives, EveryRuleHasACase) {
  std::set<const OpDef*> covered;
  for (const DerivativeCase& each : derivative_cases())
    covered.insert(subject(parse_function(each.inputs, each.op)).def);
  for (const OpDef* def : all_op_defs()) {
    const bool has_rule =
        def->jvp != nullptr || (def->regions > 0 && def != &kFused && def->name != "chunked");
    EXPECT_EQ(covered.contains(def), has_rule) << def->name;
  }
}

/// The order at which the check catches an `exp` whose slope is `slope(x, exp(x))`.
int order_caught(Value (*slope)(Value x, Value y)) {
  OpDef def = kExp;
  def.jvp = [slope](const Op& op, const Values& tangents) {
    return Values{tangents[0] * slope(op.operands[0], op.result())};
  };
  return Probe({"%a: f64[5]", "%r = exp %a"}, {"a"}, &def).first_wrong_order();
}

TEST(Derivatives, AWrongRuleIsCaughtAtItsOrder) {
  EXPECT_EQ(order_caught([](Value, Value y) { return y; }), 0);
  EXPECT_EQ(order_caught([](Value, Value y) { return y * 1.0001; }), 1);
  EXPECT_EQ(order_caught([](Value, Value y) { return stop_gradient(y); }), 2);
  EXPECT_EQ(order_caught([](Value x, Value y) { return stop_gradient(y) * (x - stop_gradient(x) + 1.0); }),
            3);
}

TEST(Derivatives, ARuleThatIsNotLinearIsABug) {
  OpDef def = kExp;
  def.jvp = [](const Op&, const Values& tangents) { return Values{tanh(tangents[0])}; };
  EXPECT_THROW(Probe({"%a: f64[5]", "%r = exp %a"}, {"a"}, &def), InternalError);
}

/// The derivative of the given order of sum(%r), along every axis at once, where finite differences say
/// nothing.
Reals derivative_at(const std::string& op, const Reals& point, int order = 1) {
  const TensorType type{DType::f64, {std::ssize(point)}};
  Module module = parse_function("%a: " + to_string(type), op);
  {
    Value f = subject(module).result();
    const Value x = module.functions[0]->body[0]->result();
    const Builder builder(*module.functions[0]);
    for (int i = 0; i < order; ++i) f = grad({f}, {x}, {full_like(f, 1)})[0];
    output("f", f);
  }
  passes::run_pipeline(module, codegen::cpu::kTraits);
  const Tensor x = generate(type, [&](const Ints& at) { return Scalar{.real = point[at[0]]}; });
  const NamedTensors outputs = run(module, {{"a", x}});
  Reals values;
  for (const Scalar element : outputs.at("f").elements) values.push_back(element.real);
  return values;
}

TEST(Kinks, HaveASlopeOfZero) {
  EXPECT_EQ(derivative_at("%r = relu %a", {-1, 0, 1}), (Reals{0, 0, 1}));
  EXPECT_EQ(derivative_at("%r = abs %a", {-1, 0, 1}), (Reals{-1, 0, 1}));
  for (int order = 1; order <= kOrder; ++order)
    EXPECT_EQ(derivative_at("%r = vector_norm %a {axes = [0]}", {0, 0}, order), (Reals{0, 0}));
}

TEST(Kinks, TiesShareTheGradient) {
  EXPECT_EQ(derivative_at("%r = maximum %a, 1.0", {0, 1, 2}), (Reals{0, 0.5, 1}));
  EXPECT_EQ(derivative_at("%r = minimum 1.0, %a", {0, 1, 2}), (Reals{1, 0.5, 0}));
  EXPECT_EQ(derivative_at("%r = reduce_max %a {axes = [0]}", {3, 1, 3}), (Reals{0.5, 0, 0.5}));
}

TEST(Kinks, AScatterSharesATieAndForgetsWhatItOverwrites) {
  const std::string operands =
      "%x = constant {value = 3.0} : f64[2]\n%i = tensor {values = [0,0,1,1]} : i32[4]\n";
  EXPECT_EQ(derivative_at(operands + "%r = scatter_max %x, %i, %a {axis = 0}", {3, 1, 4, 4}),
            (Reals{0.5, 0, 0.5, 0.5}));
  EXPECT_EQ(derivative_at(operands + "%r = scatter_set %x, %i, %a {axis = 0}", {3, 1, 4, 4}),
            (Reals{0, 1, 0, 1}));
}

TEST(Kinks, MaxPoolGivesATieToTheFirstTap) {
  EXPECT_EQ(derivative_at("%r, %tap = max_pool %a {size = [3], stride = [1], dilation = [1]}", {1, 3, 3, 3}),
            (Reals{0, 2, 0, 0}));
}

TEST(Kinks, StableFormulasAreSmoothAtZero) {
  EXPECT_EQ(derivative_at("%r = softplus %a", {0}), Reals{0.5});
  EXPECT_EQ(derivative_at("%r = softplus %a", {0}, 2), Reals{0.25});
  EXPECT_EQ(derivative_at("%r = pow %a, 2.0", {0}, 2), Reals{2});
  EXPECT_EQ(derivative_at("%r = pow %a, 2.0", {0}, 3), Reals{0});
  EXPECT_EQ(derivative_at("%r = pow 0.0, %a", {2}), Reals{0});
}

}  // namespace
}  // namespace gradplan::ir

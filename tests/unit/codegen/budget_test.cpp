// Small networks under every budget from the smallest up, against the interpreter.

#include <gtest/gtest.h>

#include "ir/axes.h"
#include "ir/indexing.h"
#include "ir/regions.h"
#include "plan/memory_use.h"
#include "support/budget_error.h"
#include "tests/unit/codegen/cases.h"

namespace gradplan::test {
namespace {

using namespace ir;

Value layer(Program& p, Value x, Values& weights, int64_t width) {
  weights.push_back(p.state({width, x.shape()[1]}));
  return tanh(dot(x, weights.back(), "bi,oi->bo") * 0.25);
}

Value convolution(Program& p, Value x, Values& weights, int64_t channels, int64_t taps) {
  weights.push_back(p.state({channels, x.shape()[1], taps, taps}));
  Shape shape = x.shape();
  shape[1] = channels;
  return conv(x, weights.back(), {{1, 1}, {1, 1}, {taps / 2, taps / 2}}, shape);
}

void descend(Program& p, Value y, const Values& weights) {
  const Value loss = mean(y * y, axis_range(0, y.rank()));
  const Values slopes = grad({loss}, weights, {full_like(loss, 1)});
  for (size_t i = 0; i < weights.size(); ++i) write(weights[i]->name, weights[i] * 0.01 - slopes[i]);
  p.out({loss});
}

const std::vector<Case> kNetworks{
    {"gradient_penalty",
     [](Program& p) {
       Values weights;
       const Value x = p.in({128, 2});
       Value h = x;
       for (const int64_t width : {12, 12, 12, 1}) h = layer(p, h, weights, width);
       descend(p, grad({h}, {x}, {full_like(h, 1)})[0], weights);
     }},
    {"batch_norm_and_dropout",
     [](Program& p) {
       Values weights;
       Value h = p.in({4, 2, 8, 8});
       const Value seed = p.in({}, DType::i64);
       for (int64_t depth = 0; depth < 8; ++depth) {
         h = softplus(normalize(convolution(p, h, weights, 4, depth % 2 == 0 ? 1 : 3), {0, 2, 3}, 1e-5));
         if (depth == 2) h = select(lt(random(seed, seed, 0, h.shape()), 0.5), h, 0.0);
       }
       descend(p, h, weights);
     }},
    {"attention_on_one_sequence",
     [](Program& p) {
       Values weights;
       Value h = p.in({48, 8});
       for (int depth = 0; depth < 2; ++depth) {
         const Value heads = transpose(reshape(layer(p, h, weights, 8), {48, 4, 2}), {1, 0, 2});
         h = h + reshape(transpose(attention(heads, heads, heads, {.causal = true}), {1, 0, 2}), h.shape());
       }
       descend(p, h, weights);
     }},
    {"large_vocabulary",
     [](Program& p) {
       Values weights;
       const Value labels = p.in({64}, DType::i64);
       check(labels, 256, {}, "label");
       descend(p, cross_entropy(layer(p, layer(p, p.in({64, 4}), weights, 4), weights, 256), labels, 1),
               weights);
     }},
    {"a_prime_number_of_rows",
     [](Program& p) {
       Values weights;
       const Value labels = p.in({263}, DType::i64);
       descend(p, cross_entropy(layer(p, p.in({263, 4}), weights, 67), labels, 1), weights);
     }},
    {"one_image_with_odd_sides",
     [](Program& p) {
       Values weights;
       Value h = p.in({1, 1, 67, 7});
       for (int64_t depth = 0; depth < 8; ++depth)
         h = softplus(normalize(convolution(p, h, weights, depth == 2 ? 6 : 4, 3), {0, 2, 3}, 1e-5));
       descend(p, h, weights);
     }},
    {"long_recurrence", [](Program& p) {
       Values weights{p.state({8, 8})};
       const Value start = p.in({16, 8});
       const auto cell = [&](const Values& in) {
         return Values{in[0] + tanh(dot(in[0], weights[0], "bi,oi->bo")) * 0.01};
       };
       descend(p, scan(start.builder(), 103, {start}, {}, cell)[0], weights);
     }}};

plan::Plan plan_for(const std::string& text, CompileOptions target, std::optional<int64_t> budget) {
  target.memory_budget = budget;
  return driver::Compiler(target).without_code(fused_module(text, target));
}

class Budgets : public testing::TestWithParam<Case> {};

TEST_P(Budgets, AreMetWithTheSameResults) {
  const std::string text = GetParam().text();
  const Reference reference = run_reference(text, 0);
  for (CompileOptions target : runnable_targets()) {
    const BudgetRange range = budget_range(text, target);
    EXPECT_LT(plan_for(text, target, range.smallest).arena_bytes,
              plan_for(text, target, {}).arena_bytes * 2 / 3);
    EXPECT_THROW(plan_for(text, target, range.smallest - 1), BudgetError);
    for (const int64_t budget : {range.smallest, (range.smallest + range.ample) / 2}) {
      SCOPED_TRACE(budget);
      EXPECT_LE(plan::peak_bytes(plan_for(text, target, budget)), budget);
      target.memory_budget = budget;
      expect_matches(text, reference, target);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Budgets, testing::ValuesIn(kNetworks), testing::PrintToStringParamName());

}  // namespace
}  // namespace gradplan::test

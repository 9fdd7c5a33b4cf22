// What each primitive's definition says of its axes, against what the interpreter does.

#include <set>

#include "ir/attention.h"
#include "ir/axes.h"
#include "tests/unit/ir/derivative_cases.h"
#include "tests/unit/ir/tensors.h"

namespace gradplan::ir {
namespace {

using enum AxisLink::Kind;

TEST(OpDefs, WhatAKernelComputesHasAxesAndACost) {
  for (const OpDef* def : all_op_defs()) {
    const bool is_computed = (def->evaluate && def->kind != OpKind::structure) || def == &kAttentionPart;
    EXPECT_EQ(def->axes != nullptr, is_computed) << def->name;
    EXPECT_EQ(def->cost != nullptr, is_computed) << def->name;
  }
}

void for_each_primitive(const std::function<void(const Op&)>& visit) {
  std::vector<DerivativeCase> cases = derivative_cases();
  cases.push_back({"%a: f64[3,4]", "%r = argsort %a {axis = 1, count = 2, descending = 0}"});
  cases.push_back({"%a: f64[2,3,2,1,5]", "%r = reshape %a : f64[3,4,5]"});
  cases.push_back({"%a: f64[12]", "%r = reshape %a : f64[2,3,2]"});
  for (const DerivativeCase& each : cases) {
    SCOPED_TRACE(fmt::format("({}) {}", each.inputs, each.op));
    const Module module = parse_function(each.inputs, each.op);
    const Op& op = *module.functions[0]->body.back();
    if (op.def->axes) visit(op);
  }
}

void expect_linked(const Shape& shape, const std::set<int64_t>& linked) {
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis)
    EXPECT_TRUE(shape[axis] == 1 || linked.contains(axis)) << "axis " << axis << " of " << to_string(shape);
}

TEST(OpDefs, EveryLongAxisIsInALink) {
  for_each_primitive([](const Op& op) {
    std::set<int64_t> of_result;
    std::vector<std::set<int64_t>> of_operands(op.operands.size());
    for (const AxisLink& link : op.def->axes(op)) {
      ASSERT_EQ(link.operand_axes.size(), op.operands.size());
      EXPECT_TRUE(link.kind == mixed || (link.kind == reduced) == (link.result_axis == kNoAxis));
      of_result.insert(link.result_axis);
      for (size_t i = 0; i < op.operands.size(); ++i) of_operands[i].insert(link.operand_axes[i]);
    }
    expect_linked(op.type().shape, of_result);
    for (size_t i = 0; i < op.operands.size(); ++i) expect_linked(op.operands[i].shape(), of_operands[i]);
  });
}

/// Into how many equal parts the link claims that the op falls apart.
int64_t independent_parts(const Op& op, const AxisLink& link) {
  if (link.result_axis == kNoAxis || link.kind == innermost) return 1;
  const int64_t size = op.type().shape[link.result_axis];
  if (link.kind == outermost) return std::gcd(size, op.operands[0].shape()[link.operand_axes[0]]);
  return link.kind == kept ? size : link.groups;
}

Tensor evaluate(const Op& op, const std::vector<Tensor>& operands) {
  std::vector<const Tensor*> pointers;
  pointers.reserve(operands.size());
  for (const Tensor& operand : operands) pointers.push_back(&operand);
  return op.def->evaluate(op, pointers);
}

TEST(OpDefs, TheFirstPartOfAResultNeedsOnlyThatOfTheOperands) {
  int64_t tested = 0;
  for_each_primitive([&](const Op& op) {
    if (!op.def->evaluate) return;
    std::mt19937_64 random(1);
    std::vector<Tensor> operands;
    operands.reserve(op.operands.size());
    for (const Value operand : op.operands) operands.push_back(random_tensor(operand.type(), random, 0.5, 2));
    const Tensor expected = evaluate(op, operands);
    for (const AxisLink& link : op.def->axes(op)) {
      const int64_t parts = independent_parts(op, link);
      if (parts == 1) continue;
      std::vector<Tensor> changed = operands;
      for (size_t i = 0; i < changed.size(); ++i) {
        const int64_t axis = link.operand_axes[i];
        const TensorType& type = operands[i].type;
        const Tensor other = random_tensor(type, random, 0.5, 2);
        for_each_index(type.shape, [&](const Ints& at) {
          if (axis != kNoAxis && at[axis] >= type.shape[axis] / parts) changed[i].at(at) = other.at(at);
        });
      }
      const Tensor actual = evaluate(op, changed);
      for_each_index(op.type().shape, [&](const Ints& at) {
        if (at[link.result_axis] >= op.type().shape[link.result_axis] / parts) return;
        EXPECT_EQ(actual.at(at).real, expected.at(at).real) << "along " << link.result_axis;
        EXPECT_EQ(actual.at(at).integer, expected.at(at).integer) << "along " << link.result_axis;
      });
      ++tested;
    }
  });
  EXPECT_GT(tested, 100);
}

}  // namespace
}  // namespace gradplan::ir

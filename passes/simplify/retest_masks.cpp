#include "passes/simplify/retest_masks.h"

#include "ir/ops.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "ir/tables.h"

namespace gradplan::passes {
namespace {

using namespace ir;

bool is_zero(Value x) {
  const std::optional<Scalar> value = constant_value(x);
  return value && is_float(x.dtype()) && value->real == 0;
}

bool tests_sign(Value x) { return x.is(kLe) && is_zero(x.op().operands[1]); }

/// The test within the ReLU that gives `y`, or null. Rounding to a type that the operand had changes nothing.
Value test_within(Value y) {
  DType rounding = y.dtype();
  if (y.is(kConvert) && y.op().operands[0].is(kConvert)) {
    rounding = y.op().operands[0].dtype();
    y = y.op().operands[0].op().operands[0];
  }
  if (!y.is(kSelect)) return {};
  const Values& in = y.op().operands;
  const bool is_exact =
      rounding == y.dtype() || (in[2].is(kConvert) && in[2].op().operands[0].dtype() == rounding);
  return is_exact && tests_sign(in[0]) && in[0].op().operands[0] == in[2] && is_zero(in[1]) ? in[0] : Value();
}

bool scales_or_shifts(Value x) {
  return x.is(kConvert) || ((x.is(kAdd) || x.is(kSub) || x.is(kMul)) && x.op().operands[1].is(kBroadcast));
}

}  // namespace

void retest_masks(Function& function) {
  const std::vector<Op*> ops = all_ops(function.body);
  IdTable<size_t> last_use(function);
  for (size_t i = 0; i < ops.size(); ++i) {
    for (const Value operand : ops[i]->operands) last_use[operand] = i;
  }
  IdTable<Value> tests(function);
  for (size_t i = 0; i < ops.size(); ++i) {
    for (Value& operand : ops[i]->operands) operand = tests[operand] ? tests[operand] : operand;
    if (ops[i]->results.empty() || !tests_sign(ops[i]->result())) continue;
    const Value test = test_within(ops[i]->operands[0]);
    if (!test) continue;
    for (Value x = test.op().operands[0]; scales_or_shifts(x); x = x.op().operands[0]) {
      if (x.is(kMul) && last_use[x] > i) tests[*ops[i]] = test;
    }
  }
  remove_dead_ops(function);
}

}  // namespace gradplan::passes

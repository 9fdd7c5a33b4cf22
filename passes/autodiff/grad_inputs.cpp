#include "passes/autodiff/grad_inputs.h"

#include "ir/axes.h"
#include "ir/grad.h"
#include "ir/regions.h"

namespace gradplan::passes {

using namespace ir;

GradInputs find_grad_inputs(const Function& function) {
  GradInputs inputs;
  for (const Op* op : all_ops(function.body)) {
    if (!op->is(kGrad)) continue;
    const GradOperands operands = grad_operands(*op);
    inputs.insert(operands.cuts.begin(), operands.cuts.end());
    inputs.insert(operands.inputs.begin(), operands.inputs.end());
  }
  return inputs;
}

bool is_grad_input(const GradInputs& inputs, Value value) {
  while (!inputs.contains(value) && value.is(kReshape)) value = value.op().operands[0];
  return inputs.contains(value);
}

}  // namespace gradplan::passes

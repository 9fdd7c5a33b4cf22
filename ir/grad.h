#pragma once

#include <span>

#include "ir/ops.h"

namespace gradplan::ir {

/// The operands of a `grad`, in their order.
struct GradOperands {
  std::span<const Value> outputs;
  std::span<const Value> cotangents;
  std::span<const Value> cuts;
  std::span<const Value> inputs;
};

/// Splits `operands`, which are those of `grad` or stand for them.
GradOperands split_grad_operands(const Op& grad, std::span<const Value> operands);
inline GradOperands grad_operands(const Op& grad) { return split_grad_operands(grad, grad.operands); }

/// As grad(), but what the users of a cut give it goes no further back. Its own cotangent, if it is an
/// output, does. If it is an input, its gradient is the former alone.
Values grad_with_cuts(const Values& outputs, const Values& inputs, const Values& cotangents,
                      const Values& cuts);

}  // namespace gradplan::ir

#pragma once

#include "ir/ops.h"

/// Ops that hold regions or steer differentiation. A region may use any value from before its op. Its
/// `argument` ops come first in it, and it may hold a `check` but no other effect.
namespace gradplan::ir {

extern const OpDef kArgument, kVariable, kWithGradientOf, kCustomVjp, kCheckpoint, kScan, kCond;

/// Builds a region's ops on its arguments, and returns the values to yield.
using RegionFunction = std::function<Values(const Values& arguments)>;

/// `x` under a new identity: a gradient with respect to the result counts only the result's own uses.
/// Gradients still pass through it to `x`.
Value variable(Value x);

/// The value of `value`, whose cotangent goes to `gradient_of` instead.
Value with_gradient_of(Value value, Value gradient_of);

/// The float values `outputs`, whose cotangents reach only the floats `inputs`, by way of `backward`. That
/// takes the op's own results and then their cotangents, and gives a gradient, or null, for each input. It
/// need not be linear, and is differentiated like any other code. If it is empty, to differentiate the op is
/// an error.
Values custom_vjp(const Values& outputs, const Values& inputs, const RegionFunction& backward);

/// What `body` returns. It marks the values within as not worth keeping for the backward pass.
Values checkpoint(Builder& builder, const std::function<Values()>& body);

/// Runs `body` `trips` times. It takes the carried values, then one row of each of `rows`, whose first axis
/// has size `trips`. It returns the next carried values, then any values to stack. The results are the last
/// carried values, then the stacks. With `reverse`, rows and stacks are walked from their end.
Values scan(Builder& builder, int64_t trips, const Values& carried, const Values& rows,
            const RegionFunction& body, bool reverse = false);

/// The values of one branch, chosen by a scalar boolean. Nothing of the other reaches the results, their
/// gradients or the call's status.
Values cond(Value condition, const std::function<Values()>& if_true, const std::function<Values()>& if_false);

Values arguments_of(const Block& region);
inline const Values& yielded_by(const Block& region) { return region.back()->operands; }
/// The values from outside `op` that its regions use, each once, in the order of their first use.
Values captured_by(const Op& op);
/// The ops of a block and of all regions within it, in program order. An op comes after those in its regions.
std::vector<Op*> all_ops(const Block& block);

}  // namespace gradplan::ir

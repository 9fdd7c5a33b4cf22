#pragma once

#include "ir/ops.h"

/// Ops that hold regions or steer differentiation. A region may use any value from before its op. Its
/// `argument` ops come first in it, and it may hold a data check but no other effect.
namespace gradplan::ir {

extern const OpDef kArgument, kVariable, kWithGradientOf, kCustomVjp, kCheckpoint, kForget, kScan, kChunked,
    kCond;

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

/// A `scan` over equal chunks of whole tensors, which has no derivative. The body takes a chunk of each of
/// `wholes` in place of a row, and the chunks that it returns are joined. `axes` has the axis that is cut for
/// each of `wholes`, and then for each joined result.
Values chunked(Builder& builder, int64_t trips, const Values& carried, const Values& wholes, const Ints& axes,
               const RegionFunction& body);

inline bool is_loop(const Op& op) { return op.is(kScan) || op.is(kChunked); }
/// The axis along which a loop walks its operand or its result at `index`, which is not carried.
int64_t operand_axis(const Op& loop, int64_t index);
int64_t result_axis(const Op& loop, int64_t index);

/// The values of one branch, chosen by a scalar boolean. Nothing of the other reaches the results, their
/// gradients or the call's status.
Values cond(Value condition, const std::function<Values()>& if_true, const std::function<Values()>& if_false);

Values arguments_of(const Block& region);
inline const Values& yielded_by(const Block& region) { return region.back()->operands; }
/// The values from outside `op` that its regions use, each once, in the order of their first use.
Values captured_by(const Op& op);
/// Its operands, then what it captures.
Values uses_of(const Op& op);
/// Marks the results of `op`, and of the ops in its regions, as work that is repeated.
void mark_recomputed(const Op& op);
/// The ops of a block and of all regions within it, in program order. An op comes after those in its regions.
std::vector<Op*> all_ops(const Block& block);

}  // namespace gradplan::ir

#pragma once

#include <span>

#include "ir/rewriter.h"

/// What the files of the differentiate pass share.
namespace gradplan::passes {

/// The rule that expands each `grad`, and prepares each op with a region for later ones.
std::optional<ir::Values> expand(ir::Rewriter& rewriter, const ir::Op& old, const ir::Values& operands);

/// Builds the gradient of sum(outputs * cotangents) for each input, through the ops of `blocks` alone. Null
/// is a symbolic zero, among the cotangents and the results. `cuts` are those of ir::grad_with_cuts().
ir::Values gradients(ir::Builder& builder, std::span<const ir::Block* const> blocks,
                     const ir::Values& outputs, const ir::Values& cotangents, const ir::Values& inputs,
                     const ir::Values& cuts = {});

/// The values that an op's results depend on differentiably. For an op with regions, those include the values
/// that it captures.
ir::Values differentiable_uses(const ir::Op& op);

/// Whether the op has no `jvp`, but is differentiated by pull_back_regions().
bool has_region_derivative(const ir::Op& op);

/// Whether the op is a composite with no `jvp`, whose derivative is its body's.
bool has_body_derivative(const ir::Op& op);

/// Given its results' cotangents, the cotangent of each of differentiable_uses(op) for which `wanted` holds.
ir::Values pull_back_regions(ir::Builder& builder, const ir::Op& op, const ir::Values& cotangents,
                             const std::vector<bool>& wanted);

/// Copies a `scan` so that it also stacks the carried values that each trip starts from, which its derivative
/// needs. Simplification drops the stacks that nothing uses.
ir::Values copy_scan_with_history(ir::Rewriter& rewriter, const ir::Op& old, const ir::Values& operands);

}  // namespace gradplan::passes

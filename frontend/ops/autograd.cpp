// Which gradients are None decides which parameters an optimizer leaves alone, weight decay included. That
// has to be known before any `grad` is expanded, so it is worked out from the forward ops.

#include <unordered_set>

#include "frontend/ops/arguments.h"

namespace gradplan::ops {
namespace {

using ValueSet = std::unordered_set<Value, Value::Hash>;
using Sources = Values (*)(const ir::Op&);

/// `roots` and the float values that they come from, other than through a `stop_gradient`.
ValueSet ancestors(Values roots, Sources sources_of) {
  ValueSet found;
  while (!roots.empty()) {
    const Value value = roots.back();
    roots.pop_back();
    if (!is_float(value.dtype()) || !found.insert(value).second || value.is(ir::kStopGradient)) continue;
    const Values sources = sources_of(value.op());
    roots.insert(roots.end(), sources.begin(), sources.end());
  }
  return found;
}

/// The values that the backward pass of a `grad` reads. A bias that is added last is not among their
/// ancestors, so a gradient penalty alone gives it no gradient.
Values backward_sources(const ir::Op& grad) {
  const auto cotangents = grad.operands.begin() + grad.attributes.integer("outputs");
  const auto inputs = cotangents + grad.attributes.integer("outputs");
  const ValueSet before_outputs =
      ancestors({grad.operands.begin(), cotangents}, [](const ir::Op& op) { return op.operands; });
  ValueSet on_path(inputs, grad.operands.end());
  Values sources(cotangents, inputs);
  for (const auto& op : grad.function->body) {
    const auto varies = [&](Value value) { return on_path.contains(value); };
    if (op->is(ir::kStopGradient) || std::ranges::none_of(op->operands, varies)) continue;
    for (const Value result : op->all_results()) {
      if (!before_outputs.contains(result)) continue;
      on_path.insert(result);
      if (op->is(ir::kMul) || op->def->kind == ir::OpKind::contraction) {
        if (varies(op->operands[0])) sources.push_back(op->operands[1]);
        if (varies(op->operands[1])) sources.push_back(op->operands[0]);
      } else if (op->is(ir::kDiv) && !varies(op->operands[1])) {
        sources.push_back(op->operands[1]);
      } else if (op->is(ir::kDiv) || !op->def->transpose) {
        sources.push_back(result);
      }
    }
  }
  return sources;
}

}  // namespace

Value detach(Value x) { return is_float(x.dtype()) ? ir::stop_gradient(x) : x; }

Values grad(Value output, const Values& inputs, Value grad_output) {
  const Checker check("grad", output);
  check(is_float(output.dtype()), "cannot differentiate {}, which is not a float", to_string(output.type()));
  check(grad_output || output.type().elements() == 1,
        "needs a scalar to differentiate, but has {}; sum it, or give 'grad_outputs'",
        to_string(output.type()));
  check.companion("grad_outputs", grad_output, output, output.shape());

  const ValueSet reached = ancestors(
      {output}, [](const ir::Op& op) { return op.is(ir::kGrad) ? backward_sources(op) : op.operands; });
  Values used;
  for (const Value input : inputs) {
    check(is_float(input.dtype()), "cannot differentiate with respect to {}, which is not a float",
          to_string(input.type()));
    if (reached.contains(input)) used.push_back(input);
  }
  Values gradients(inputs.size());
  if (used.empty()) return gradients;
  const Values computed = ir::grad({output}, used, {grad_output ? grad_output : ir::full_like(output, 1)});
  auto next = computed.begin();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (reached.contains(inputs[i])) gradients[i] = *next++;
  }
  return gradients;
}

}  // namespace gradplan::ops

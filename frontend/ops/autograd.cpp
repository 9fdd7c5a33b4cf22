// Which gradients are None decides which parameters an optimizer leaves alone, weight decay included. That
// has to be known before any `grad` is expanded, so it is worked out from the forward ops.

#include <unordered_set>

#include "frontend/ops/arguments.h"
#include "ir/regions.h"

namespace gradplan::ops {
namespace {

using ValueSet = std::unordered_set<Value, Value::Hash>;

/// Finds what the derivative of a value passes through, into regions too.
class Paths {
 public:
  /// With `through_backward`, a gradient comes from the values that its backward pass reads, and otherwise
  /// from its operands.
  explicit Paths(bool through_backward) : through_backward_(through_backward) {}

  /// `roots` and the float values that they come from, each with those of them that use it.
  ir::ValueMap<Values> ancestors(Values roots) {
    ir::ValueMap<Values> users;
    for (const Value root : roots) users[root];
    while (!roots.empty()) {
      const Value value = roots.back();
      roots.pop_back();
      for (const Value source : sources_of(value)) {
        if (!is_float(source.dtype())) continue;
        if (!users.contains(source)) roots.push_back(source);
        users[source].push_back(value);
      }
    }
    return users;
  }

 private:
  Values sources_of(Value value) {
    const ir::Op& op = value.op();
    const int64_t index = ir::position_of(op.all_results(), value);
    if (op.is(ir::kStopGradient)) return {};
    if (op.is(ir::kArgument)) return bound_[value];
    if (op.is(ir::kGrad) && through_backward_) return backward_sources(op);
    if (op.is(ir::kCustomVjp))
      return {op.operands.begin() + op.attributes.integer("outputs"), op.operands.end()};
    if (op.is(ir::kScan)) bind_arguments(op);
    if (op.regions.empty()) return op.operands;
    Values sources;
    for (const ir::Block& region : op.regions) sources.push_back(ir::yielded_by(region)[index]);
    return sources;
  }

  void bind_arguments(const ir::Op& scan) {
    const Values arguments = ir::arguments_of(scan.regions[0]);
    for (int64_t i = 0; i < std::ssize(arguments); ++i) {
      Values& sources = bound_[arguments[i]] = {scan.operands[i]};
      if (i < scan.attributes.integer("carried")) sources.push_back(ir::yielded_by(scan.regions[0])[i]);
    }
  }

  /// The values that the backward pass of a `grad` reads. A bias that is added last is not among their
  /// ancestors, so a gradient penalty alone gives it no gradient.
  Values backward_sources(const ir::Op& grad) {
    const auto cotangents = grad.operands.begin() + grad.attributes.integer("outputs");
    const auto inputs = cotangents + grad.attributes.integer("outputs");
    Paths forward(false);
    ir::ValueMap<Values> users = forward.ancestors({grad.operands.begin(), cotangents});
    bound_.merge(forward.bound_);

    ValueSet computed;
    for (Values next(inputs, grad.operands.end()); !next.empty();) {
      const Value value = next.back();
      next.pop_back();
      std::ranges::copy_if(users[value], std::back_inserter(next),
                           [&](Value user) { return computed.insert(user).second; });
    }
    const auto varies = [&](Value value) {
      return computed.contains(value) || std::find(inputs, grad.operands.end(), value) != grad.operands.end();
    };

    Values sources(cotangents, inputs);
    for (const Value result : computed) {
      const ir::Op& op = result.op();
      const bool only_passes_on =
          op.is(ir::kArgument) || op.is(ir::kCheckpoint) || op.is(ir::kScan) || op.is(ir::kVariable);
      if (op.is(ir::kMul) || op.def->kind == ir::OpKind::contraction) {
        if (varies(op.operands[0])) sources.push_back(op.operands[1]);
        if (varies(op.operands[1])) sources.push_back(op.operands[0]);
      } else if (op.is(ir::kDiv) && !varies(op.operands[1])) {
        sources.push_back(op.operands[1]);
      } else if (op.is(ir::kCustomVjp)) {
        std::ranges::copy(ir::captured_by(op), std::back_inserter(sources));
        sources.push_back(result);
      } else if (op.is(ir::kDiv) || (!op.def->transpose && !only_passes_on)) {
        sources.push_back(result);
      }
    }
    return sources;
  }

  bool through_backward_;
  ir::ValueMap<Values> bound_;  ///< What each argument of a loop stands for.
};

}  // namespace

Value detach(Value x) { return is_float(x.dtype()) ? ir::stop_gradient(x) : x; }

Values grad(Value output, const Values& inputs, Value grad_output) {
  const Checker check("grad", output);
  check(is_float(output.dtype()), "cannot differentiate {}, which is not a float", to_string(output.type()));
  check(grad_output || output.type().elements() == 1,
        "needs a scalar to differentiate, but has {}; sum it, or give 'grad_outputs'",
        to_string(output.type()));
  check.companion("grad_outputs", grad_output, output, output.shape());

  const ir::ValueMap<Values> reached = Paths(true).ancestors({output});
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

#include "passes/autodiff/differentiate.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ir/ops.h"
#include "ir/rewriter.h"

namespace gradplan::passes {
namespace {

using namespace ir;
using ValueSet = std::unordered_set<Value, Value::Hash>;

/// Sums of cotangents. A value that has none has the symbolic zero.
class Cotangents {
 public:
  void add(Value value, Value cotangent) {
    Value& sum = sums_[value];
    sum = sum ? sum + cotangent : cotangent;
  }

  Value operator[](Value value) const {
    const auto found = sums_.find(value);
    return found != sums_.end() ? found->second : Value();
  }

 private:
  ValueMap<Value> sums_;
};

/// Grows `dependent` by the float results of the ops from `begin` on that depend on it differentiably, and
/// returns those ops.
std::vector<const Op*> propagate(const Block& block, size_t begin, ValueSet& dependent) {
  std::vector<const Op*> ops;
  for (const auto& op : block | std::views::drop(begin)) {
    const bool depends = std::ranges::any_of(op->operands, [&](Value x) { return dependent.contains(x); });
    if (!depends || !op->def->jvp) continue;
    ops.push_back(op.get());
    for (const Value result : op->all_results()) {
      if (is_float(result.dtype())) dependent.insert(result);
    }
  }
  return ops;
}

/// Linearizes `op` on stand-in tangents, then transposes the linear ops that this built, last first. Those
/// ops are left dead; the factors that they computed from forward values live on in the transposed ones.
void pull_back(Builder& builder, const Op& op, const ValueSet& active, Cotangents& cotangents) {
  builder.location = op.location;
  const size_t begin = builder.block().size();
  Values tangents;
  ValueSet linear;
  for (const Value operand : op.operands) {
    tangents.push_back(active.contains(operand) ? input(builder, "tangent", operand.type()) : Value());
    if (tangents.back()) linear.insert(tangents.back());
  }
  const Values result_tangents = op.def->jvp(op, tangents);
  const std::vector<const Op*> linear_ops = propagate(builder.block(), begin, linear);

  Cotangents local;
  for (size_t i = 0; i < result_tangents.size(); ++i) {
    if (const Value cotangent = cotangents[op.result(i)]) local.add(result_tangents[i], cotangent);
  }
  for (const Op* step : std::views::reverse(linear_ops)) {
    internal_check(step->def->transpose != nullptr, "the derivative of {} is not linear: it uses {}",
                   op.def->name, step->def->name);
    const Value cotangent = local[step->result()];
    for (size_t i = 0; cotangent && i < step->operands.size(); ++i) {
      if (linear.contains(step->operands[i]))
        local.add(step->operands[i], step->def->transpose(*step, i, cotangent));
    }
  }
  for (size_t i = 0; i < tangents.size(); ++i) {
    if (const Value cotangent = local[tangents[i]]) cotangents.add(op.operands[i], cotangent);
  }
}

void name_gradient(Value gradient, Value of) {
  if (gradient->name.empty() && !of->name.empty() && !gradient.is(kConstant))
    gradient->name = "d." + of->name;
}

Values expand_grad(Builder& builder, const Op& grad, const Values& operands) {
  const int64_t outputs = grad.attributes.integer("outputs");
  const Values inputs(operands.begin() + 2 * outputs, operands.end());
  ValueSet active(inputs.begin(), inputs.end());
  const std::vector<const Op*> ops = propagate(builder.block(), 0, active);

  Cotangents cotangents;
  for (int64_t i = 0; i < outputs; ++i) cotangents.add(operands[i], operands[outputs + i]);
  for (const Op* op : std::views::reverse(ops)) {
    bool reached = false;
    for (const Value result : op->all_results()) {
      if (!cotangents[result]) continue;
      name_gradient(cotangents[result], result);
      reached = true;
    }
    if (reached) pull_back(builder, *op, active, cotangents);
  }

  builder.location = grad.location;
  Values gradients;
  for (size_t i = 0; i < inputs.size(); ++i) {
    gradients.push_back(cotangents[inputs[i]] ? cotangents[inputs[i]] : full_like(inputs[i], 0));
    if (grad.results[i].name.empty()) name_gradient(gradients.back(), inputs[i]);
  }
  return gradients;
}

}  // namespace

void differentiate(Function& function) {
  rewrite(function, [&](Rewriter& rewriter, const Op& old, const Values& operands) -> std::optional<Values> {
    if (old.is(kGrad)) return expand_grad(rewriter.builder(), old, operands);
    // Text IR may already be fused. Opening the regions here spares every later pass from them.
    if (old.is(kFused)) return rewriter.rewrite_region(old);
    return std::nullopt;
  });
}

void differentiate(Module& module) {
  for (const auto& function : module.functions) differentiate(*function);
}

}  // namespace gradplan::passes

#include "passes/autodiff/differentiate.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ir/grad.h"
#include "ir/regions.h"
#include "passes/autodiff/reverse_mode.h"
#include "passes/memory/checkpoints.h"
#include "support/compile_monitor.h"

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
/// returns those ops. Dependence ends at the `cuts`.
std::vector<const Op*> propagate(const Block& block, size_t begin, ValueSet& dependent,
                                 const ValueSet& cuts = {}) {
  std::vector<const Op*> ops;
  for (const auto& op : block | std::views::drop(begin)) {
    if (std::ranges::none_of(differentiable_uses(*op), [&](Value x) { return dependent.contains(x); }))
      continue;
    ops.push_back(op.get());
    for (const Value result : op->all_results()) {
      if (is_float(result.dtype()) && !cuts.contains(result)) dependent.insert(result);
    }
  }
  return ops;
}

/// Linearizes `op` on stand-in tangents, then transposes the linear ops that this built, last first. Those
/// ops are left dead; the factors that they computed from forward values live on in the transposed ones.
void pull_back_by_jvp(Builder& builder, const Op& op, const Values& incoming, const ValueSet& active,
                      Cotangents& cotangents) {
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
    if (incoming[i]) local.add(result_tangents[i], incoming[i]);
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

/// The cotangent of each of differentiable_uses(op), or nothing if its `jvp` is the way to those.
std::optional<Values> pull_back_whole(Builder& builder, const Op& op, const Values& incoming,
                                      const std::vector<bool>& wanted) {
  if (has_region_derivative(op)) return pull_back_regions(builder, op, incoming, wanted);
  if (has_body_derivative(op)) {
    Values operands = op.operands;
    Values floats;
    for (Value& operand : operands) {
      if (is_float(operand.dtype())) floats.push_back(operand = variable(operand));
    }
    const Values outputs = op.def->body(op, operands);
    const Values found =
        gradients(builder, std::span(builder.open_blocks()).last(1), outputs, incoming, floats);
    Values outgoing;
    for (auto next = found.begin(); const Value operand : operands)
      outgoing.push_back(is_float(operand.dtype()) ? *next++ : Value());
    return outgoing;
  }
  return op.def->vjp ? op.def->vjp(op, incoming, wanted) : std::nullopt;
}

void pull_back(Builder& builder, const Op& op, const Values& incoming, const ValueSet& active,
               Cotangents& cotangents) {
  const Values uses = differentiable_uses(op);
  std::vector<bool> wanted;
  for (const Value use : uses) wanted.push_back(active.contains(use));
  const std::optional<Values> outgoing = pull_back_whole(builder, op, incoming, wanted);
  if (!outgoing) pull_back_by_jvp(builder, op, incoming, active, cotangents);
  for (size_t i = 0; outgoing && i < outgoing->size(); ++i) {
    if (wanted[i] && (*outgoing)[i]) cotangents.add(uses[i], (*outgoing)[i]);
  }
}

void name_gradient(Value gradient, Value of) {
  if (gradient->name.empty() && !of->name.empty() && !gradient.is(kConstant))
    gradient->name = "d." + of->name;
}

Values expand_grad(Builder& builder, const Op& grad, const Values& operands) {
  const auto [outputs, cotangents, cuts, inputs] = split_grad_operands(grad, operands);
  const auto list = [](std::span<const Value> part) { return Values(part.begin(), part.end()); };
  const std::vector<const Block*> blocks = builder.open_blocks();
  Values results = gradients(builder, blocks, list(outputs), list(cotangents), list(inputs), list(cuts));
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!results[i]) results[i] = full_like(inputs[i], 0);
    if (grad.results[i].name.empty()) name_gradient(results[i], inputs[i]);
  }
  return results;
}

}  // namespace

Values gradients(Builder& builder, std::span<const Block* const> blocks, const Values& outputs,
                 const Values& cotangents, const Values& inputs, const Values& cuts) {
  const ValueSet cut(cuts.begin(), cuts.end());
  ValueSet active(inputs.begin(), inputs.end());
  std::vector<const Op*> ops;
  for (const Block* block : blocks)
    std::ranges::copy(propagate(*block, 0, active, cut), std::back_inserter(ops));

  const Location location = builder.location;
  Cotangents sums;
  Cotangents past_cuts;  // What a cut hands back, in place of the sum that its users give it.
  const auto handed_back = [&](Value value) -> Cotangents& { return cut.contains(value) ? past_cuts : sums; };
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (cotangents[i]) handed_back(outputs[i]).add(outputs[i], cotangents[i]);
  }
  for (const Op* op : std::views::reverse(ops)) {
    stop_if_cancelled();
    Values incoming;
    bool reached = false;
    for (const Value result : op->all_results()) {
      incoming.push_back(handed_back(result)[result]);
      if (!incoming.back()) continue;
      name_gradient(incoming.back(), result);
      reached = true;
    }
    builder.location = op->location;
    if (reached) pull_back(builder, *op, incoming, active, sums);
  }
  builder.location = location;
  Values results;
  for (const Value input : inputs) results.push_back(sums[input]);
  return results;
}

std::optional<Values> expand(Rewriter& rewriter, const Op& old, const Values& operands) {
  if (old.is(kGrad)) return expand_grad(rewriter.builder(), old, operands);
  // A backward region is expanded each time that a gradient calls it, where it sees the forward ops.
  if (old.is(kCustomVjp)) return rewriter.copy(old, operands);
  if (old.is(kScan)) return copy_scan_with_history(rewriter, old, operands);
  // Text IR may already be fused. Opening the regions here spares every later pass from them.
  if (old.is(kFused)) return rewriter.rewrite_region(old.regions[0], {}, expand);
  return std::nullopt;
}

void differentiate(Function& function, std::string_view mark) {
  open_checkpoints(function);
  rewrite_in_place(function, [&](Rewriter& rewriter, const Op& old, const Values& operands) {
    const Block& block = rewriter.builder().block();
    const size_t begin = block.size();
    std::optional<Values> results = expand(rewriter, old, operands);
    if (!old.is(kGrad) || mark.empty()) return results;
    for (const auto& op : block | std::views::drop(begin)) {
      op->location.node += mark;
      for (const Block& region : op->regions) {
        for (Op* inner : all_ops(region)) inner->location.node += mark;
      }
    }
    return results;
  });
}

void differentiate(Module& module) {
  for (const auto& function : module.functions) differentiate(*function);
}

}  // namespace gradplan::passes

#include "passes/simplify/simplify.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/ops.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/simplify/prune_scans.h"
#include "passes/simplify/rules.h"

namespace gradplan::passes {
namespace {

using namespace ir;

bool is_commutative(const Op& op) {
  return op.is(kAdd) || op.is(kMul) || op.is(kEq) || op.is(kNe) || op.is(kAnd) || op.is(kOr) || op.is(kXor);
}

/// Equal for two ops exactly if they compute the same thing.
std::string identity_of(const Op& op) {
  std::vector<const void*> operands;
  for (const Value operand : op.operands) operands.push_back(operand.operator->());
  if (is_commutative(op)) std::ranges::sort(operands);
  std::string key(op.def->name);
  for (const void* operand : operands) key += fmt::format(" {}", operand);
  for (const AttributeSpec& spec : op.def->attributes) key += " " + to_string(op.attributes.at(spec.name));
  if (op.def->declares_type) key += to_string(op.type());
  return key;
}

Value apply_rules(const Op& op) {
  switch (op.def->kind) {
    case OpKind::elementwise: return simplify_elementwise(op);
    case OpKind::movement:
    case OpKind::reduction:
    case OpKind::contraction: return simplify_linear(op);
    default:
      return op.is(kStopGradient) || op.is(kVariable) || op.is(kWithGradientOf) ||
                     op.is(kParameterGradient) || op.is(kUnshared)
                 ? op.operands[0]
                 : Value();
  }
}

std::optional<Values> drop_custom_backward(Rewriter& /*rewriter*/, const Op& old, const Values& operands) {
  user_check(!old.is(kGrad) && !old.is(kFused) && !old.is(kCheckpoint), old.location,
             "{}: run the differentiate pass first", old.def->name);
  return old.is(kCustomVjp) ? std::optional(operands) : std::nullopt;
}

void rebuild(Function& function) {
  struct Built {
    Values values;
    const Block* block;  ///< They are in scope while this is open.
  };
  std::unordered_map<std::string, Built> built;
  Rewriter rewriter(function);
  Builder& builder = rewriter.builder();
  builder.folder = [&](const Op& op) -> std::optional<Values> {
    if (op.is(kCheckCondition) && is_constant(op.operands[0], 0)) return Values();
    if (op.def->kind == OpKind::effect || !op.regions.empty()) return std::nullopt;
    const std::string identity = identity_of(op);
    const auto found = built.find(identity);
    // A region makes its own constants and broadcasts: to capture one could get it stored.
    const bool is_free = op.is(kConstant) || op.is(kIota) || op.is(kBroadcast);
    if (found != built.end() &&
        contains(std::span(builder.open_blocks()).last(is_free ? 1 : builder.open_blocks().size()),
                 found->second.block))
      return found->second.values;
    const Value simpler = apply_rules(op);
    built[identity] = {simpler ? Values{simpler} : op.all_results(), &builder.block()};
    return simpler ? std::optional(Values{simpler}) : std::nullopt;
  };
  for (const auto& old : rewriter.old_body()) rewriter.rewrite(*old, drop_custom_backward);
}

}  // namespace

void simplify(Function& function) {
  rebuild(function);
  remove_dead_ops(function);
  prune_scans(function);
}

}  // namespace gradplan::passes

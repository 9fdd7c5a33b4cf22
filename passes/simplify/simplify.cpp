#include "passes/simplify/simplify.h"

#include <algorithm>

#include "ir/ops.h"
#include "ir/rewriter.h"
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
    default: return op.is(kStopGradient) ? op.operands[0] : Value();
  }
}

}  // namespace

void simplify(Function& function) {
  Rewriter rewriter(function);
  std::unordered_map<std::string, Values> built;
  rewriter.builder().folder = [&](const Op& op) -> std::optional<Values> {
    if (op.def->kind == OpKind::effect) return std::nullopt;
    std::string identity = identity_of(op);
    if (const auto found = built.find(identity); found != built.end()) return found->second;
    const Value simpler = apply_rules(op);
    built.emplace(std::move(identity), simpler ? Values{simpler} : op.all_results());
    return simpler ? std::optional(Values{simpler}) : std::nullopt;
  };
  for (const auto& old : rewriter.old_body()) {
    user_check(!old->is(kGrad) && !old->is(kFused), old->location, "{}: run the differentiate pass first",
               old->def->name);
    rewriter.rewrite(*old);
  }
  remove_dead_ops(function);
}

}  // namespace gradplan::passes

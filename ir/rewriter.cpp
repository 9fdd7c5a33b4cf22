#include "ir/rewriter.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

namespace gradplan::ir {
namespace {

void remove_dead(Block& block, std::unordered_set<const Op*>& live) {
  for (const auto& op : std::views::reverse(block)) {
    if (op->def->kind == OpKind::effect) live.insert(op.get());
    if (!live.contains(op.get())) continue;
    for (Block& region : op->regions) remove_dead(region, live);
    for (const Value operand : op->operands) live.insert(&operand.op());
  }
  std::erase_if(block, [&](const auto& op) { return !live.contains(op.get()); });
}

}  // namespace

Rewriter::Rewriter(Function& function) : old_body_(std::exchange(function.body, {})), builder_(function) {}

Values Rewriter::operands_of(const Op& old) const {
  Values operands;
  for (const Value operand : old.operands) operands.push_back((*this)[operand]);
  return operands;
}

void Rewriter::rewrite(const Op& old, const Rule& rule) {
  builder_.location = old.location;
  const Values operands = operands_of(old);
  std::optional<Values> results = rule ? rule(*this, old, operands) : std::nullopt;
  if (!results) {
    results = old.regions.empty()
                  ? builder_.add_like(old, operands)
                  : builder_.add_with_region(*old.def, [&] { return rewrite_region(old, rule); });
  }
  for (size_t i = 0; i < old.results.size(); ++i) {
    const Value replacement = results->at(i);
    internal_check(replacement.type() == old.results[i].type, "rewriting {} changed its type", old.def->name);
    if (replacement->name.empty()) replacement->name = old.results[i].name;
    if (replacement->layout.empty()) replacement->layout = old.results[i].layout;
    replace(old.result(i), replacement);
  }
}

Values Rewriter::rewrite_region(const Op& old, const Rule& rule) {
  const Block& region = old.regions.front();
  for (size_t i = 0; i + 1 < region.size(); ++i) rewrite(*region[i], rule);
  return operands_of(*region.back());
}

void rewrite(Function& function, const Rewriter::Rule& rule) {
  Rewriter rewriter(function);
  for (const auto& old : rewriter.old_body()) rewriter.rewrite(*old, rule);
  remove_dead_ops(function);
}

void remove_dead_ops(Function& function) {
  std::unordered_set<const Op*> live;
  remove_dead(function.body, live);
}

}  // namespace gradplan::ir

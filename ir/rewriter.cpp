#include "ir/rewriter.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "ir/conditions.h"
#include "ir/regions.h"

namespace gradplan::ir {
namespace {

void remove_dead(Block& block, std::unordered_set<const Op*>& live) {
  for (const auto& op : std::views::reverse(block)) {
    if (has_effect(*op)) live.insert(op.get());
    if (!live.contains(op.get())) continue;
    for (Block& region : op->regions) remove_dead(region, live);
    for (const Value operand : op->operands) live.insert(&operand.op());
  }
  std::erase_if(block, [&](const auto& op) { return !live.contains(op.get()); });
}

bool holds_check(const Op& op) {
  // A custom backward runs only where a gradient asks for it.
  if (op.is(kCustomVjp)) return false;
  return is_data_check(op) || std::ranges::any_of(op.regions, [](const Block& region) {
           return std::ranges::any_of(region, [](const auto& inner) { return holds_check(*inner); });
         });
}

void carry_hints(Value from, Value to) {
  if (to->name.empty()) to->name = from->name;
  if (to->layout.empty()) to->layout = from->layout;
  to->is_recomputed |= from->is_recomputed;
}

}  // namespace

Rewriter::Rewriter(Function& function)
    : old_body_(std::exchange(function.body, {})),
      own_builder_(std::in_place, function),
      builder_(*own_builder_) {}

Value Rewriter::operator[](Value old) const {
  const auto found = replacements_.find(old);
  internal_check(found != replacements_.end() || !own_builder_, "a value is used before it is rewritten");
  return found != replacements_.end() ? found->second : old;
}

Values Rewriter::operands_of(const Op& old) const {
  Values operands;
  for (const Value operand : old.operands) operands.push_back((*this)[operand]);
  return operands;
}

void Rewriter::rewrite(const Op& old, const Rule& rule) {
  builder_.location = old.location;
  const Values operands = operands_of(old);
  std::optional<Values> results = rule ? rule(*this, old, operands) : std::nullopt;
  if (!results) results = copy(old, operands, rule);
  for (size_t i = 0; i < old.results.size(); ++i) {
    const Value replacement = results->at(i);
    replace(old.result(i), replacement);
    if (!replacement) continue;
    internal_check(replacement.type() == old.results[i].type, "rewriting {} changed its type", old.def->name);
    carry_hints(old.result(i), replacement);
  }
}

Values Rewriter::copy(const Op& old, const Values& operands, const Rule& rule) {
  if (old.regions.empty()) return builder_.add_like(old, operands);
  std::vector<Builder::RegionBody> bodies;
  bodies.reserve(old.regions.size());
  for (const Block& region : old.regions)
    bodies.emplace_back([&] { return rewrite_region(region, {}, rule); });
  return builder_.add_with_regions(*old.def, bodies, operands, old.attributes);
}

Values Rewriter::rewrite_region(const Block& region, const Values& arguments, const Rule& rule) {
  const Location location = builder_.location;
  for (size_t i = 0; i < arguments.size(); ++i) {
    replace(region[i]->result(), arguments[i]);
    if (arguments[i] && arguments[i].is(kArgument)) carry_hints(region[i]->result(), arguments[i]);
  }
  for (size_t i = arguments.size(); i + 1 < region.size(); ++i) rewrite(*region[i], rule);
  builder_.location = location;
  return operands_of(*region.back());
}

void rewrite(Function& function, const Rewriter::Rule& rule) {
  Rewriter rewriter(function);
  for (const auto& old : rewriter.old_body()) rewriter.rewrite(*old, rule);
  remove_dead_ops(function);
}

std::unique_ptr<Function> clone(const Function& function) {
  auto copy = std::make_unique<Function>(Function{.name = function.name, .sizes = function.sizes});
  Builder builder(*copy);
  Rewriter rewriter(builder);
  for (const auto& op : function.body) rewriter.rewrite(*op);
  return copy;
}

void remove_dead_ops(Function& function) {
  std::unordered_set<const Op*> live;
  remove_dead(function.body, live);
}

bool has_effect(const Op& op) { return op.def->kind == OpKind::effect || holds_check(op); }

}  // namespace gradplan::ir

#include "ir/rewriter.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/conditions.h"
#include "ir/regions.h"
#include "ir/tables.h"
#include "support/compile_monitor.h"

namespace gradplan::ir {
namespace {

void remove_dead(Block& block, IdSet& live) {
  for (auto& op : std::views::reverse(block)) {
    if (!live.contains(*op) && !must_keep(*op)) {
      op.reset();
      continue;
    }
    for (Block& region : op->regions) remove_dead(region, live);
    for (const Value operand : op->operands) live.insert(operand.op());
  }
  std::erase(block, nullptr);
}

void renumber(const Block& block) {
  for (const auto& op : block) {
    for (const Block& region : op->regions) renumber(region);
    assign_ids(*op);
  }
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
      builder_(*own_builder_),
      replacements_by_id_(function.ids) {
  function.body.reserve(old_body_.size());
}

Value Rewriter::operator[](Value old) const {
  std::optional<Value> replacement;
  if (old->id < replacements_by_id_.size()) {
    replacement = replacements_by_id_[old->id];
  } else if (const auto found = replacements_.find(old); found != replacements_.end()) {
    replacement = found->second;
  }
  internal_check(replacement || !own_builder_ || has_moved_ops_, "a value is used before it is rewritten");
  return replacement.value_or(old);
}

void Rewriter::replace(Value old, Value replacement) {
  if (old->id < replacements_by_id_.size()) {
    replacements_by_id_[old->id] = replacement;
  } else {
    replacements_[old] = replacement;
  }
}

Values Rewriter::operands_of(const Op& old) const {
  Values operands;
  operands.reserve(old.operands.size());
  for (const Value operand : old.operands) operands.push_back((*this)[operand]);
  return operands;
}

void Rewriter::rewrite(const Op& old, const Rule& rule) {
  stop_if_cancelled();
  builder_.location = old.location;
  const Values operands = operands_of(old);
  const std::optional<Values> results = rule ? rule(*this, old, operands) : std::nullopt;
  replace_results(old, results ? *results : copy(old, operands, rule));
}

void Rewriter::move(size_t position, const Rule& rule) {
  Op& old = *old_body_[position];
  has_moved_ops_ = true;
  if (!old.regions.empty() && (rule || builder_.folder)) {
    rewrite(old, rule);
    return;
  }
  stop_if_cancelled();
  builder_.location = old.location;
  std::optional<Values> results = rule ? rule(*this, old, operands_of(old)) : std::nullopt;
  if (!results) {
    update_operands(old);
    results = builder_.adopt(old_body_[position]);
  }
  if (results) replace_results(old, *results);
}

void Rewriter::update_operands(Op& op) const {
  for (Value& operand : op.operands) operand = (*this)[operand];
  for (const Block& region : op.regions) {
    for (const auto& inner : region) update_operands(*inner);
  }
}

void Rewriter::replace_results(const Op& old, const Values& results) {
  for (size_t i = 0; i < old.results.size(); ++i) {
    const Value replacement = results.at(i);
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

void rewrite_in_place(Function& function, const Rewriter::Rule& rule, const Builder::Folder& folder) {
  Rewriter rewriter(function);
  rewriter.builder().folder = folder;
  for (size_t position = 0; position < rewriter.old_body().size(); ++position) rewriter.move(position, rule);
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
  IdSet live;
  remove_dead(function.body, live);
  function.ids = 0;
  renumber(function.body);
}

bool must_keep(const Op& op) { return op.def->is_pinned() || holds_check(op); }

bool holds_check(const Op& op) {
  // A custom backward runs only where a gradient asks for it.
  if (op.is(kCustomVjp)) return false;
  return is_data_check(op) || std::ranges::any_of(op.regions, [](const Block& region) {
           return std::ranges::any_of(region, [](const auto& inner) { return holds_check(*inner); });
         });
}

}  // namespace gradplan::ir

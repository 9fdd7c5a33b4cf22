#include "passes/memory/checkpoints.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/memory/ties.h"
#include "passes/simplify/prune_scans.h"

namespace gradplan::passes {
namespace {

using namespace ir;

bool holds(const Function& function, const OpDef& def) {
  return std::ranges::any_of(all_ops(function.body), [&](const Op* op) { return op->is(def); });
}

std::optional<Values> open(Rewriter& rewriter, const Op& old, const Values& /*operands*/) {
  if (!old.is(kCheckpoint)) return std::nullopt;
  Values results = rewriter.rewrite_region(old.regions[0], {}, open);
  Values bounds = results;
  for (const Value captured : captured_by(old)) bounds.push_back(rewriter[captured]);
  rewriter.builder().add(kForget, bounds, {{"results", std::ssize(results)}});
  return results;
}

class Recomputer {
 public:
  explicit Recomputer(const Function& function) {
    const Ties ties(function);
    std::ranges::copy(ties.seen_from(function.body), std::back_inserter(ties_));
    for (const Op* op : all_ops(function.body)) {
      positions_.emplace(op, positions_.size());
      if (is_loop(*op)) std::ranges::copy(ties.seen_from(op->regions[0]), std::back_inserter(ties_));
    }
  }

  std::optional<Values> operator()(Rewriter& rewriter, const Op& old, const Values& /*operands*/) {
    if (old.is(kForget)) {
      forget(old, rewriter.builder().block());
      return Values();
    }
    recall(rewriter, old);
    rewriter.builder().location = old.location;
    return rewriter.copy(old, rewriter.operands_of(old), std::ref(*this));
  }

 private:
  void forget(const Op& marker, const Block& block) {
    const int64_t count = marker.attributes.integer("results");
    const auto captured = std::span(marker.operands).subspan(count);
    std::unordered_set<Value, Value::Hash> seen(captured.begin(), captured.end());
    Values pending(marker.operands.begin(), marker.operands.begin() + count);
    std::erase_if(pending, [&](Value result) { return !seen.insert(result).second; });
    const size_t results = pending.size();
    for (size_t i = 0; i < pending.size(); ++i) {
      const Op& op = pending[i].op();
      if (op.def->kind == OpKind::source || op.is(kArgument)) continue;
      if (i >= results && !holds_collective(op)) forgotten_[pending[i]] = &block;
      for (const Value use : uses_of(op)) {
        if (seen.insert(use).second) pending.push_back(use);
      }
    }
    // What is compared with a value that stays must stay too.
    const auto stays = [&](Value value) { return seen.contains(value) && !forgotten_.contains(value); };
    for (const Tie& tie : ties_) {
      if (tie.pick == nullptr || std::ranges::none_of(tie.pick->all_results(), stays)) continue;
      for (const Op* sum : tie.sums) {
        for (const Value result : sum->all_results()) forgotten_.erase(result);
      }
    }
  }

  /// Computes again what `user` needs, if it was forgotten in the block that is being built.
  void recall(Rewriter& rewriter, const Op& user) {
    std::map<size_t, const Op*> needed;
    for (Values pending = uses_of(user); !pending.empty();) {
      const Value value = pending.back();
      pending.pop_back();
      const auto found = forgotten_.find(value);
      if (found == forgotten_.end() || found->second != &rewriter.builder().block()) continue;
      forgotten_.erase(found);
      if (needed.emplace(positions_.at(&value.op()), &value.op()).second)
        std::ranges::copy(uses_of(value.op()), std::back_inserter(pending));
    }
    for (const auto& [position, op] : needed) {
      rewriter.rewrite(*op, [](Rewriter&, const Op& old, const Values&) {
        return old.is(kForget) ? std::optional(Values()) : std::nullopt;
      });
      for (const Value result : op->all_results()) forgotten_.erase(result);
      mark_recomputed(rewriter[op->result()].op());
    }
  }

  std::unordered_map<const Op*, size_t> positions_;
  ValueMap<const Block*> forgotten_;
  std::vector<Tie> ties_;
};

}  // namespace

void open_checkpoints(Function& function) {
  if (holds(function, kCheckpoint)) rewrite_in_place(function, open);
}

void recompute_checkpoints(Function& function) {
  if (!holds(function, kForget)) return;
  rewrite(function, Recomputer(function));
  prune_scans(function);
}

}  // namespace gradplan::passes

#include "passes/simplify/prune_scans.h"

#include <ranges>

#include "ir/axes.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "ir/tables.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// Liveness by value, where remove_dead_ops() goes by op.
class Liveness {
 public:
  explicit Liveness(const Function& function) { visit(function.body); }

  bool is_live(Value value) const { return live_.contains(value); }
  bool is_live(const Op& op) const {
    return std::ranges::any_of(op.results, [&](Result& result) { return is_live(Value(&result)); }) ||
           must_keep(op);
  }

  /// Whether a scan needs the value that it yields at `index`.
  bool yields(const Op& scan, int64_t index) const {
    return is_live(scan.result(index)) ||
           (index < scan.attributes.integer("carried") && is_live(scan.regions[0][index]->result()));
  }

  /// Whether a scan needs its operand at `index`.
  bool takes(const Op& scan, int64_t index) const {
    return index < scan.attributes.integer("carried") ? yields(scan, index)
                                                      : is_live(scan.regions[0][index]->result());
  }

  /// Whether nothing of the op is dead, outside its regions.
  bool is_whole(const Op& op) const {
    if (!is_live(op) || !is_loop(op)) return is_live(op);
    return std::ranges::all_of(axis_range(0, std::ssize(op.operands)),
                               [&](int64_t i) { return takes(op, i); }) &&
           std::ranges::all_of(axis_range(0, std::ssize(op.results)),
                               [&](int64_t i) { return yields(op, i); });
  }

 private:
  void visit(const Block& block, size_t skipped = 0) {
    for (const auto& op : std::views::reverse(block) | std::views::drop(skipped)) {
      if (!is_live(*op)) continue;
      if (is_loop(*op)) {
        visit_scan(*op);
        continue;
      }
      for (const Block& region : op->regions) visit(region);
      for (const Value operand : op->operands) live_.insert(operand);
    }
  }

  void visit_scan(const Op& scan) {
    const Values& yielded = yielded_by(scan.regions[0]);
    for (size_t before = SIZE_MAX; before != live_.size();) {
      before = live_.size();
      for (int64_t i = 0; i < std::ssize(yielded); ++i) {
        if (yields(scan, i)) live_.insert(yielded[i]);
      }
      visit(scan.regions[0], 1);
    }
    for (int64_t i = 0; i < std::ssize(scan.operands); ++i) {
      if (takes(scan, i)) live_.insert(scan.operands[i]);
    }
  }

  IdSet live_;
};

/// `values` at `positions` of a list of `size`, with nulls between.
Values scattered(const Values& values, const Ints& positions, size_t size) {
  Values list(size);
  for (size_t i = 0; i < positions.size(); ++i) list[positions[i]] = values[i];
  return list;
}

}  // namespace

void prune_scans(Function& function) {
  const std::vector<Op*> ops = all_ops(function.body);
  if (std::ranges::none_of(ops, [](const Op* op) { return is_loop(*op); })) return;
  const Liveness liveness(function);
  if (std::ranges::all_of(ops, [&](const Op* op) { return liveness.is_whole(*op); })) return;
  const Rewriter::Rule prune = [&](Rewriter& rewriter, const Op& old,
                                   const Values& operands) -> std::optional<Values> {
    if (!liveness.is_live(old)) return Values(old.results.size());
    if (!is_loop(old)) return std::nullopt;
    Ints taken = axis_range(0, std::ssize(operands));
    std::erase_if(taken, [&](int64_t i) { return !liveness.takes(old, i); });
    Ints yielded = axis_range(0, std::ssize(old.results));
    std::erase_if(yielded, [&](int64_t i) { return !liveness.yields(old, i); });
    const auto rows = std::ranges::lower_bound(taken, old.attributes.integer("carried"));
    const auto body = [&](const Values& arguments) {
      return pick(
          rewriter.rewrite_region(old.regions[0], scattered(arguments, taken, operands.size()), prune),
          yielded);
    };
    const int64_t trips = old.attributes.integer("trips");
    const Values carried = pick(operands, Ints(taken.begin(), rows));
    const Values walked = pick(operands, Ints(rows, taken.end()));
    Ints axes;
    for (const int64_t i : std::span(taken).subspan(carried.size())) axes.push_back(operand_axis(old, i));
    for (const int64_t i : std::span(yielded).subspan(carried.size())) axes.push_back(result_axis(old, i));
    const Values results = old.is(kScan) ? scan(rewriter.builder(), trips, carried, walked, body,
                                                old.attributes.integer("reverse") != 0)
                                         : chunked(rewriter.builder(), trips, carried, walked, axes, body);
    return scattered(results, yielded, old.results.size());
  };
  rewrite_in_place(function, prune);
}

}  // namespace gradplan::passes

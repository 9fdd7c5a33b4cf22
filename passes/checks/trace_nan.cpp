#include "passes/checks/trace_nan.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "ir/axes.h"
#include "ir/non_finite.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/lower/control_flow.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// A value that may be where a NaN starts.
struct Suspect {
  Value first_nans;  ///< One for each trip of the loops around it. They are 0 unless it is to blame.
  Shape shape;
  std::string subject;
  Location location;
};

// Flags are scalar booleans, and the null value is false.
Value either(Value a, Value b) { return a && b ? a | b : (a ? a : b); }

Value only_if(Value flag, Value first_nans) {
  return select(broadcast(flag, first_nans.shape(), {}), first_nans, 0.0);
}

/// Whether the result has a NaN just if an operand has. Such results may be far larger than their operands.
bool keeps_every_element(const Op& op) {
  return op.is(kBroadcast) || op.is(kReshape) || op.is(kTranspose) || op.is(kConcat) || op.is(kForget);
}

Location unmarked(Location location) {
  if (location.node.ends_with(kBackwardMark))
    location.node.resize(location.node.size() - kBackwardMark.size());
  return location;
}

std::string subject_of(const Op& op) {
  if (op.is(kInput)) return fmt::format("the input '{}'", op.attributes.text("name"));
  if (op.is(kRead)) return fmt::format("the state '{}'", op.attributes.text("state"));
  return fmt::format("{}the result of {}",
                     op.location.node.ends_with(kBackwardMark) ? "in the backward pass, " : "", op.def->name);
}

class Tracer {
 public:
  explicit Tracer(Rewriter& rewriter) : rewriter_(rewriter), builder_(rewriter.builder()) {}

  /// Copies a block's ops but for its `yield` and its checks for non-finite values. Gives its suspects in
  /// program order.
  std::vector<Suspect> trace(const Block& block) {
    // A region's arguments must come before all else in it.
    const size_t arguments = arguments_of(block).size();
    for (size_t i = 0; i < arguments; ++i) copy(*block[i]);
    for (size_t i = 0; i < block.size(); ++i) {
      if (block[i]->is(kYield) || block[i]->is(kCheckNonFinite)) continue;
      if (i >= arguments) copy(*block[i]);
      look_for_nan(*block[i]);
    }
    return accuse(block);
  }

 private:
  void copy(const Op& old) {
    rewriter_.rewrite(old, [&](Rewriter&, const Op&, const Values& operands) {
      builder_.location = unmarked(old.location);
      return old.is(kScan) ? std::optional(copy_scan(old, operands)) : std::nullopt;
    });
  }

  /// The scan also stacks the first NaNs of its body.
  Values copy_scan(const Op& scan, const Values& operands) {
    std::vector<Suspect>& suspects = suspects_within_[&scan];
    const auto body = [&] {
      suspects = trace(scan.regions[0]);
      Values yielded = rewriter_.operands_of(*scan.regions[0].back());
      for (const Suspect& suspect : suspects) yielded.push_back(suspect.first_nans);
      builder_.location = unmarked(scan.location);
      return yielded;
    };
    Values results = builder_.add_with_regions(kScan, {body}, operands, scan.attributes);
    for (size_t i = 0; i < suspects.size(); ++i) suspects[i].first_nans = results[scan.results.size() + i];
    results.resize(scan.results.size());
    return results;
  }

  void look_for_nan(const Op& old) {
    for (const Value result : old.all_results()) {
      if (!is_float(result.dtype())) continue;
      const std::optional<Scalar> known = constant_value(result);
      if (old.is(kIota) || (known && !std::isnan(known->real))) continue;
      if (keeps_every_element(old)) {
        has_nan_[result] = any_nan(old.operands);
      } else {
        first_nans_[result] = first_nan(rewriter_[result]);
        has_nan_[result] = ne(first_nans_[result], 0.0);
      }
    }
  }

  Value any_nan(const Values& olds) {
    Value any;
    for (const Value old : olds) any = either(any, has_nan_[old]);
    return any;
  }

  /// Walks back from the block's effects, through the values that hold a NaN.
  std::vector<Suspect> accuse(const Block& block) {
    ValueMap<Value> passes_nan_on;
    std::vector<Suspect> suspects;
    for (const auto& op : std::views::reverse(block)) {
      builder_.location = unmarked(op->location);
      const Values uses = uses_of(*op);
      Value is_on_the_way;
      if (op->def->is_pinned()) is_on_the_way = constant(builder_, {DType::boolean, {}}, 1.0);
      for (const Value result : op->all_results()) {
        if (!passes_nan_on[result] || !has_nan_[result]) continue;
        const Value is_guilty = passes_nan_on[result] & has_nan_[result];
        is_on_the_way = either(is_on_the_way, is_guilty);
        if (!first_nans_.contains(result) || op->is(kScan) || op->is(kArgument)) continue;
        const Value inherited = any_nan(uses);
        suspects.push_back({only_if(inherited ? is_guilty & ~inherited : is_guilty, first_nans_[result]),
                            result.shape(), subject_of(*op), builder_.location});
      }
      if (!is_on_the_way) continue;
      for (const Suspect& inner : std::views::reverse(suspects_within_[op.get()]))
        suspects.emplace_back(inner).first_nans = only_if(is_on_the_way, inner.first_nans);
      for (const Value use : uses) passes_nan_on[use] = either(passes_nan_on[use], is_on_the_way);
    }
    std::ranges::reverse(suspects);
    return suspects;
  }

  Rewriter& rewriter_;
  Builder& builder_;
  // The keys are of the old function.
  ValueMap<Value> first_nans_;
  ValueMap<Value> has_nan_;
  std::map<const Op*, std::vector<Suspect>> suspects_within_;
};

/// A `select` then discards the branch that is not taken, like any other harmless NaN.
void flatten_conds(Function& function) {
  Rewriter rewriter(function);
  rewriter.builder().folder = [&builder = rewriter.builder()](const Op& op) {
    return op.is(kCond) ? std::optional(flatten_cond(builder, op)) : std::nullopt;
  };
  for (const auto& op : rewriter.old_body()) {
    user_check(!op->is(kReport), op->location, "cannot trace a NaN in IR that the commit pass has seen");
    rewriter.rewrite(*op);
  }
}

}  // namespace

void trace_nan(Function& function) {
  flatten_conds(function);
  Rewriter rewriter(function);
  for (const Suspect& suspect : Tracer(rewriter).trace(rewriter.old_body())) {
    rewriter.builder().location = suspect.location;
    check_non_finite(suspect.first_nans, suspect.shape, suspect.subject);
  }
  // A NaN's origin says more than the loss or the gradient that it spoils, so those checks go last.
  for (const auto& op : rewriter.old_body()) {
    if (op->is(kCheckNonFinite)) rewriter.rewrite(*op);
  }
  remove_dead_ops(function);
}

}  // namespace gradplan::passes

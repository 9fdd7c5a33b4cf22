// The derivatives of custom_vjp, cond and scan. Each runs a copy of a region, with autodiff applied within
// it.

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ir/axes.h"
#include "ir/conditions.h"
#include "ir/regions.h"
#include "passes/autodiff/reverse_mode.h"

namespace gradplan::passes {
namespace {

using namespace ir;

void append(Values& list, std::span<const Value> more) { list.insert(list.end(), more.begin(), more.end()); }
Value or_zeros(Value gradient, Value like) { return gradient ? gradient : full_like(like, 0); }

// A scan keeps its products for the backward pass if together they are at most this many times the size of
// what it carries, as a recurrent layer's gates are. One with fewer terms is soon done again.
constexpr int64_t kMaxKeptShare = 4;
constexpr int64_t kMinKeptTerms = 128;

Values products_to_keep(const Block& body, std::span<const Value> carried) {
  int64_t room = 0;
  for (const Value value : carried) room += kMaxKeptShare * value.type().bytes();
  Values products;
  for (const auto& op : body) {
    if (!op->is(kDot) ||
        op->def->cost(*op).multiply_adds < kMinKeptTerms * static_cast<double>(op->type().elements()))
      continue;
    products.push_back(op->result());
    room -= op->type().bytes();
    if (room < 0) return {};
  }
  return products;
}

/// Builds a region's forward values again, but takes those that were `kept` as they are. Only a custom
/// backward keeps its checks: the others have run.
Values recompute(Builder& builder, const Block& region, const Values& arguments,
                 const ValueMap<Value>& kept = {}) {
  return Rewriter(builder).rewrite_region(
      region, arguments, [&](Rewriter& rewriter, const Op& old, const Values& operands) {
        if (old.is(kDot) && kept.contains(old.result())) {
          const Value again = rewriter.copy(old, operands)[0];
          return std::optional(Values{with_gradient_of(stop_gradient(kept.at(old.result())), again)});
        }
        if (old.is(kCustomVjp)) return std::optional(rewriter.copy(old, operands));
        return is_data_check(old) ? std::optional(Values()) : std::nullopt;
      });
}

/// Gradients through the region that is being built, and nothing outside it.
Values local_gradients(Builder& builder, const Values& outputs, const Values& cotangents,
                       const Values& inputs) {
  return gradients(builder, std::span(builder.open_blocks()).last(1), outputs, cotangents, inputs);
}

Values scan_with_history(Builder& builder, const Op& like, const Values& carried, const Values& rows,
                         bool reverse, const RegionFunction& body) {
  const auto with_history = [&](const Values& arguments) {
    Values yielded = body(arguments);
    for (const Value start : std::span(arguments).first(carried.size())) {
      if (!contains(std::span(yielded).subspan(carried.size()), start)) yielded.push_back(start);
    }
    return yielded;
  };
  return scan(builder, like.attributes.integer("trips"), carried, rows, with_history, reverse);
}

/// Positions in a list of values.
Ints where(size_t count, const std::function<bool(int64_t)>& holds) {
  Ints positions = axis_range(0, static_cast<int64_t>(count));
  std::erase_if(positions, std::not_fn(holds));
  return positions;
}

Values pull_back_custom(Builder& builder, const Op& op, const Values& cotangents) {
  user_check(!yielded_by(op.regions[0]).empty(), op.location,
             "a gradient reaches this custom gradient, whose backward is not defined to that order");
  Values arguments = op.all_results();
  for (size_t i = 0; i < cotangents.size(); ++i) arguments.push_back(or_zeros(cotangents[i], op.result(i)));
  Values results = Rewriter(builder).rewrite_region(op.regions[0], arguments, expand);
  for (Value& result : results) {
    if (const auto element = constant_value(result); element && element->real == 0) result = {};
  }
  return results;
}

Values pull_back_cond(Builder& builder, const Op& op, const Values& cotangents,
                      const std::vector<bool>& wanted) {
  const Values uses = differentiable_uses(op);
  const Ints chosen = where(uses.size(), [&](int64_t i) { return wanted[i]; });
  const Values inputs = pick(uses, chosen);
  const auto branch = [&](size_t index) {
    return [&, index] {
      Values results =
          local_gradients(builder, recompute(builder, op.regions[index], {}), cotangents, inputs);
      std::ranges::transform(results, inputs, results.begin(), or_zeros);
      return results;
    };
  };
  const Values found = cond(op.operands[0], branch(0), branch(1));
  Values results(uses.size());
  for (size_t i = 0; i < chosen.size(); ++i) results[chosen[i]] = found[i];
  return results;
}

/// The backward pass of a scan is a scan the other way. Each trip computes the forward trip again from its
/// history. It carries the cotangents of the carried values, and running sums for the captured ones.
class ScanPullBack {
 public:
  ScanPullBack(Builder& builder, const Op& op, const Values& cotangents, const std::vector<bool>& wanted)
      : builder_(builder),
        op_(op),
        body_(op.regions[0]),
        cotangents_(cotangents),
        uses_(differentiable_uses(op)),
        count_(op.attributes.integer("carried")) {
    const Values arguments = arguments_of(body_);
    const int64_t operands = std::ssize(arguments);
    find_reached(arguments);
    carried_ = where(count_, [&](int64_t i) { return cotangents[i] || reached_.contains(arguments[i]); });
    stacks_ = where(cotangents.size(), [&](int64_t i) { return i >= count_ && cotangents[i]; });
    rows_ = where(operands,
                  [&](int64_t i) { return i >= count_ && wanted[i] && reached_.contains(arguments[i]); });
    captured_ = where(uses_.size(),
                      [&](int64_t i) { return i >= operands && wanted[i] && reached_.contains(uses_[i]); });
  }

  Values build() {
    Values carried;
    for (const int64_t i : carried_) carried.push_back(or_zeros(cotangents_[i], op_.result(i)));
    for (const int64_t i : captured_) carried.push_back(full_like(uses_[i], 0));
    Values rows;
    const auto stacked = std::span(yielded_by(body_)).subspan(count_);
    for (int64_t i = 0; i < count_; ++i)
      rows.push_back(op_.result(count_ + position_of(stacked, body_[i]->result())));
    append(rows, std::span(op_.operands).subspan(count_));
    append(rows, pick(cotangents_, stacks_));
    for (const auto& inner : body_) {
      if (!inner->is(kDot) || !contains(stacked, inner->result())) continue;
      kept_.push_back(inner->result());
      rows.push_back(op_.result(count_ + position_of(stacked, inner->result())));
    }

    const Values found =
        scan_with_history(builder_, op_, carried, rows, op_.attributes.integer("reverse") == 0,
                          [&](const Values& arguments) { return trip(arguments); });
    Values results(uses_.size());
    auto next = found.begin();
    for (const Ints* group : {&carried_, &captured_, &rows_}) {
      for (const int64_t i : *group) results[i] = *next++;
    }
    return results;
  }

 private:
  /// The values in the body that a cotangent reaches on any trip. Leaving the others out saves more than
  /// work: an explicit zero times an infinite factor would be NaN.
  void find_reached(const Values& arguments) {
    const Values& yielded = yielded_by(body_);
    for (size_t before = SIZE_MAX; before != reached_.size();) {
      before = reached_.size();
      for (int64_t i = 0; i < std::ssize(yielded); ++i) {
        if (cotangents_[i] || (i < count_ && reached_.contains(arguments[i]))) reached_.insert(yielded[i]);
      }
      for (const auto& op : std::views::reverse(body_)) {
        if (std::ranges::none_of(op->all_results(), [&](Value result) { return reached_.contains(result); }))
          continue;
        for (const Value use : differentiable_uses(*op)) {
          if (is_float(use.dtype())) reached_.insert(use);
        }
      }
    }
  }

  Values trip(const Values& arguments) {
    std::span<const Value> rest = arguments;
    const auto take = [&](size_t count) {
      const Values taken(rest.begin(), rest.begin() + static_cast<int64_t>(count));
      rest = rest.subspan(count);
      return taken;
    };
    Values cotangents = take(carried_.size());
    const Values sums = take(captured_.size());
    const Values forward = take(op_.operands.size());
    append(cotangents, take(stacks_.size()));
    ValueMap<Value> kept;
    for (const Value product : kept_) kept[product] = take(1)[0];

    const Values yielded = recompute(builder_, body_, forward, kept);
    Values outputs = pick(yielded, carried_);
    append(outputs, pick(yielded, stacks_));
    Values inputs = pick(forward, carried_);
    append(inputs, pick(uses_, captured_));
    append(inputs, pick(forward, rows_));
    Values results = local_gradients(builder_, outputs, cotangents, inputs);
    for (size_t i = 0; i < sums.size(); ++i) {
      Value& result = results[carried_.size() + i];
      result = result ? sums[i] + result : sums[i];
    }
    std::ranges::transform(results, inputs, results.begin(), or_zeros);
    return results;
  }

  Builder& builder_;
  const Op& op_;
  const Block& body_;
  const Values& cotangents_;
  Values uses_;
  int64_t count_;
  std::unordered_set<Value, Value::Hash> reached_;
  // What takes part in the backward scan. The first two lists are positions among the scan's results, and the
  // others among its uses.
  Ints carried_;
  Ints stacks_;
  Ints rows_;
  Ints captured_;
  Values kept_;  ///< The body's products that the scan has stacked.
};

}  // namespace

bool has_region_derivative(const Op& op) { return op.is(kCustomVjp) || is_loop(op) || op.is(kCond); }

bool has_body_derivative(const Op& op) { return op.def->body && !op.def->jvp; }

Values differentiable_uses(const Op& op) {
  if (op.is(kCustomVjp)) return {op.operands.begin() + op.attributes.integer("outputs"), op.operands.end()};
  if (!has_region_derivative(op)) return op.def->jvp || has_body_derivative(op) ? op.operands : Values();
  return uses_of(op);
}

Values pull_back_regions(Builder& builder, const Op& op, const Values& cotangents,
                         const std::vector<bool>& wanted) {
  user_check(!op.is(kChunked), op.location, "chunked: has no derivative; use scan");
  if (op.is(kCustomVjp)) return pull_back_custom(builder, op, cotangents);
  if (op.is(kCond)) return pull_back_cond(builder, op, cotangents, wanted);
  // Two `grad` ops by different inputs, as a hook makes, then build equal scans. Simplification merges those,
  // and drops what neither uses. A custom backward may fail, so it must be asked for.
  const bool may_fail =
      std::ranges::any_of(all_ops(op.regions[0]), [](const Op* inner) { return inner->is(kCustomVjp); });
  return ScanPullBack(builder, op, cotangents, may_fail ? wanted : std::vector(wanted.size(), true)).build();
}

Values copy_scan_with_history(Rewriter& rewriter, const Op& old, const Values& operands) {
  const auto rows = operands.begin() + old.attributes.integer("carried");
  return scan_with_history(
      rewriter.builder(), old, {operands.begin(), rows}, {rows, operands.end()},
      old.attributes.integer("reverse") != 0, [&](const Values& arguments) {
        Values yielded = rewriter.rewrite_region(old.regions[0], arguments, expand);
        const auto carried = std::span(arguments).first(rows - operands.begin());
        for (const Value product : products_to_keep(rewriter.builder().block(), carried)) {
          if (!contains(std::span(yielded).subspan(carried.size()), product)) yielded.push_back(product);
        }
        return yielded;
      });
}

}  // namespace gradplan::passes

#include "passes/loops/nest_scans.h"

#include <algorithm>
#include <cmath>

#include "ir/regions.h"
#include "ir/rewriter.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// With fewer trips, two nested scans would keep as many carried values as one.
constexpr int64_t kMinNestedTrips = 9;

/// The first axis of `x` as `leading`.
Value with_leading(Value x, size_t dropped, Shape leading) {
  leading.insert(leading.end(), x.shape().begin() + static_cast<int64_t>(dropped), x.shape().end());
  return reshape(x, leading);
}

class Nester {
 public:
  Nester(Rewriter& rewriter, const Op& old, const Values& operands)
      : rewriter_(rewriter),
        old_(old),
        count_(old.attributes.integer("carried")),
        reverse_(old.attributes.integer("reverse") != 0),
        carried_(operands.begin(), operands.begin() + count_),
        rows_(operands.begin() + count_, operands.end()),
        stacks_(old.results.size() - count_) {}

  Values build() {
    const int64_t trips = old_.attributes.integer("trips");
    const auto inner = static_cast<int64_t>(std::sqrt(trips));
    const int64_t rest = trips % inner;
    run(reverse_ ? rest : 0, trips / inner, inner);
    if (rest > 0) run(reverse_ ? 0 : trips - rest, 1, rest);
    Values results = carried_;
    for (Values& parts : stacks_) {
      if (reverse_) std::ranges::reverse(parts);
      results.push_back(concat(parts, 0));
    }
    return results;
  }

 private:
  /// Runs `outer` times `inner` trips, on the rows from `first` on.
  void run(int64_t first, int64_t outer, int64_t inner) {
    Builder& builder = rewriter_.builder();
    Values rows;
    for (const Value all : rows_)
      rows.push_back(with_leading(slice_axis(all, 0, first, first + outer * inner), 1, {outer, inner}));
    const auto trip = [&](const Values& arguments) {
      return rewriter_.rewrite_region(old_.regions[0], arguments);
    };
    const auto trips = [&](const Values& arguments) {
      const auto middle = arguments.begin() + count_;
      return scan(builder, inner, {arguments.begin(), middle}, {middle, arguments.end()}, trip, reverse_);
    };
    const Values results = scan(builder, outer, carried_, rows, trips, reverse_);
    carried_.assign(results.begin(), results.begin() + count_);
    for (size_t i = 0; i < stacks_.size(); ++i)
      stacks_[i].push_back(with_leading(results[count_ + i], 2, {outer * inner}));
  }

  Rewriter& rewriter_;
  const Op& old_;
  int64_t count_;
  bool reverse_;
  Values carried_;
  Values rows_;
  std::vector<Values> stacks_;
};

}  // namespace

void nest_scans(Function& function) {
  rewrite(function, [](Rewriter& rewriter, const Op& old, const Values& operands) -> std::optional<Values> {
    if (!old.is(kScan) || old.attributes.integer("trips") < kMinNestedTrips) return std::nullopt;
    // A failed check names its position by the trip.
    if (holds_check(old)) return std::nullopt;
    return Nester(rewriter, old, operands).build();
  });
}

}  // namespace gradplan::passes

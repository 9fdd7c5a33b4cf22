#include "passes/fusion/split_reductions.h"

#include <ranges>

#include "ir/axes.h"
#include "ir/indexing.h"
#include "ir/rewriter.h"
#include "passes/fusion/bound_operands.h"
#include "passes/fusion/split_sorts.h"
#include "passes/layout/choose_layouts.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// With fewer terms than this for each partial result, the second reduction is as slow as the first.
constexpr int64_t kMinPartTerms = 32;
constexpr int64_t kMaxDivisorTries = 1000;

int64_t innermost_axis(Value x) {
  const Ints layout = layout_of(x);
  for (const int64_t axis : std::views::reverse(layout)) {
    if (x.shape()[axis] > 1) return axis;
  }
  return x.rank() - 1;
}

/// How many partial results each result should have.
int64_t parts_wanted(Value x, const Ints& axes, const TargetTraits& traits) {
  const int64_t terms = element_count(pick(x.shape(), axes));
  if (terms < 2 * kMinPartTerms) return 1;
  int64_t tiles = x.type().elements() / terms;
  if (const int64_t inner = innermost_axis(x); !contains(axes, inner)) {
    tiles = tiles / x.shape()[inner] * ceil_div(x.shape()[inner], traits.contiguous_elements);
  }
  const int64_t worth_running = std::min(traits.min_tiles, x.type().elements() / traits.small_work);
  const int64_t parts = std::max(ceil_div(worth_running, tiles), ceil_div(terms, traits.max_serial_terms));
  return std::min(parts, terms / kMinPartTerms);
}

/// `x` with `axis` cut into about `parts` rows, padded if no count near that divides it.
Value cut_axis(const OpDef& def, Value x, int64_t axis, int64_t parts) {
  const int64_t size = x.shape()[axis];
  const int64_t inner = innermost_axis(x);
  int64_t rows = parts;
  while (rows <= parts + std::min(parts, kMaxDivisorTries) && size % rows != 0) ++rows;
  if (size % rows != 0) {
    rows = parts;
    const Ints none(x.rank(), 0);
    Ints high = none;
    high[axis] = round_up(size, rows) - size;
    x = pad(x, none, high, none, identity_of(combiner_of(def), x.dtype()));
  }
  Shape shape = x.shape();
  shape[axis] /= rows;
  shape.insert(shape.begin() + axis, rows);
  x = reshape(x, shape);
  x->layout = layout_with_innermost(x.rank(), inner >= axis ? inner + 1 : inner);
  return x;
}

Value reduce_in_parts(const OpDef& def, Value x, Ints axes, const TargetTraits& traits) {
  const int64_t parts = parts_wanted(x, axes, traits);
  if (parts <= 1) return apply(def, {x}, {{"axes", axes}});

  const Ints layout = layout_of(x);
  const int64_t outer =
      *std::ranges::find_if(layout, [&](int64_t a) { return contains(axes, a) && x.shape()[a] > 1; });
  if (element_count(pick(x.shape(), axes)) / x.shape()[outer] >= kMinPartTerms ||
      x.shape()[outer] <= 2 * parts) {
    std::erase(axes, outer);
  } else {
    x = cut_axis(def, x, outer, parts);
    for (int64_t& axis : axes) axis += axis >= outer ? 1 : 0;
  }
  const Ints kept = other_axes(x.rank(), axes);
  const Value partial = reduce_in_parts(def, x, axes, traits);
  if (const int64_t inner = innermost_axis(x); contains(kept, inner)) {
    partial->layout = layout_with_innermost(partial.rank(), position_of(kept, inner));
  }
  return reduce_in_parts(def, partial, {position_of(kept, outer)}, traits);
}

}  // namespace

void split_reductions(Function& function, const TargetTraits& traits) {
  rewrite_in_place(function, [&](Rewriter&, const Op& old, const Values& operands) -> std::optional<Values> {
    if (old.is(kArgsort)) return Values{sort_in_parallel(old, operands[0], traits)};
    if (old.is(kConcat)) return Values{concat_in_groups(old, operands, traits)};
    if (!old.is(kReduceSum) && !old.is(kReduceMax) && !old.is(kReduceMin)) return std::nullopt;
    if (traits.reduces_in_two_launches) return std::nullopt;
    return Values{reduce_in_parts(*old.def, operands[0], old.attributes.ints("axes"), traits)};
  });
}

}  // namespace gradplan::passes

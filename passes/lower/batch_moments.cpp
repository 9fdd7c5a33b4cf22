#include "passes/lower/batch_moments.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/moments.h"
#include "passes/fusion/storage.h"

namespace gradplan::passes {

using namespace ir;

namespace {

constexpr int kMaxSummedProducts = 4;

/// Whether `x` is a product's large result, perhaps with a bias, that is stored as bf16.
bool is_coarse_product(Value x, const Settings& settings, int depth = 0) {
  if (x.type().bytes() < settings.traits.min_narrowed_bytes) return false;
  while (is_view(x.op()) || x.is(kConvert) || (x.is(kAdd) && x.op().operands[1].is(kBroadcast)))
    x = x.op().operands[0];
  // A product of a concatenation has become such a sum.
  if (x.is(kAdd) && depth < kMaxSummedProducts) {
    return std::ranges::all_of(x.op().operands,
                               [&](Value term) { return is_coarse_product(term, settings, depth + 1); });
  }
  if (x.op().def->kind != OpKind::contraction) return false;
  return x.dtype() == DType::bf16 ||
         (x.dtype() == DType::f32 && settings.options.precision.of(!x.is(kDot)) == Precision::bf16);
}

}  // namespace

// The difference of the two sums is off by about 2^-22 of the squared mean. Rounding the elements to bf16 has
// already added 2^-20 of it to their variance.
std::optional<Values> moments_in_one_pass(const Op& moments, const Settings& settings) {
  const Value x = moments.operands[0];
  const Ints& axes = moments.attributes.ints("axes");
  if (axes.empty() || axes[0] != 0 || x.dtype() != DType::f32 || !is_coarse_product(x, settings))
    return std::nullopt;
  const Value average = mean(x, axes);
  return Values{average, maximum(mean(x * x, axes) - average * average, 0.0)};
}

std::optional<Values> moments_in_more_parts(const Op& moments, const TargetTraits& traits) {
  const Value x = moments.operands[0];
  const Ints& axes = moments.attributes.ints("axes");
  if (axes.empty() || axes[0] != 0) return std::nullopt;
  const int64_t examples = axes.size() > 1 ? x.shape()[0] : 1;
  const int64_t tiles = examples * ceil_div(moments.type().elements(), traits.contiguous_elements);
  const int64_t wanted = ceil_div(std::min(traits.min_tiles, x.type().elements() / traits.small_work), tiles);
  const int64_t cut = axes.size() > 1 ? axes[1] : 0;
  const int64_t size = x.shape()[cut];
  int64_t parts = std::min(wanted, size);
  while (parts > 1 && parts < 4 * wanted && size % parts != 0) ++parts;
  if (parts <= 1 || size % parts != 0) return std::nullopt;

  Shape shape = x.shape();
  shape[cut] /= parts;
  shape.insert(shape.begin() + cut, parts);
  Ints inner;
  for (const int64_t axis : axes) {
    if (axis >= cut) inner.push_back(axis + 1);
  }
  const Moments found = moments_in_parts(reshape(x, shape), cut > 0 ? Ints{0, cut} : Ints{0}, inner);
  return Values{found.mean, found.variance};
}

}  // namespace gradplan::passes

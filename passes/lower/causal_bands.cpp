#include "passes/lower/causal_bands.h"

#include <algorithm>

#include "ir/attention.h"
#include "ir/axes.h"
#include "passes/lower/mask_bands.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// Four bands skip three eighths of a causal attention's scores. More would skip little more, and each needs
// its own kernels. Those of a sliding window are alike.
constexpr int64_t kCausalBands = 4;
constexpr int64_t kMaxBands = 16;

int64_t row_axis(Value x) { return x.rank() - 2; }
int64_t rows_of(Value x) { return x.shape()[row_axis(x)]; }

Value placed_at(Value x, int64_t first, int64_t rows) {
  const Ints none(x.rank(), 0);
  Ints low = none;
  Ints high = none;
  low[row_axis(x)] = first;
  high[row_axis(x)] = rows - first - rows_of(x);
  return pad(x, low, high, none);
}

/// A slice that stays a broadcast, so that what is the same for every head is still computed once.
Value slice_of_mask(Value mask, int64_t axis, int64_t start, int64_t stop) {
  if (!mask.is(kBroadcast)) return slice_axis(mask, axis, start, stop);
  const Ints& axes = mask.op().attributes.ints("axes");
  const Value source = mask.op().operands[0];
  Shape shape = mask.shape();
  shape[axis] = stop - start;
  return broadcast(contains(axes, axis) ? slice_axis(source, position_of(axes, axis), start, stop) : source,
                   shape, axes);
}

}  // namespace

std::optional<Values> in_causal_bands(const Op& op, const Settings& settings) {
  if (!op.is(kAttention) && !op.is(kAttentionGrad)) return std::nullopt;
  const Values& in = op.operands;
  const Scoring whole = scoring_of(op, in);
  const int64_t queries = rows_of(in[0]);
  const int64_t keys = rows_of(in[1]);
  Band open = whole.mask ? open_band(whole.mask) : Band();
  // With the main diagonal, each band has a key, and its first query is not before its first key.
  open = {std::clamp<int64_t>(open.low, -queries, 0),
          whole.causal ? 0 : std::clamp<int64_t>(open.high, 0, keys)};
  const int64_t side = std::min(queries, keys);
  const int64_t height = round_up(
      std::clamp((open.high - open.low) / 2, ceil_div(side, kMaxBands), ceil_div(side, kCausalBands)),
      settings.traits.min_band_rows);
  const bool hides_much = open.high < keys / 2 || -open.low < queries / 2;
  if (!hides_much || side < 2 * height) return std::nullopt;

  Values bands;
  Values shared(2);  // The gradients of the keys and of the values.
  for (int64_t first = 0, end = 0; first < queries; first = end) {
    end = first + height < side ? first + height : queries;
    const int64_t first_key = std::max<int64_t>(first + open.low, 0);
    const int64_t end_key = std::min(end + open.high, keys);
    const auto own = [&](Value x) { return slice_axis(x, row_axis(x), first, end); };
    const auto seen = [&](Value x) { return slice_axis(x, row_axis(x), first_key, end_key); };
    Scoring scoring = whole;
    scoring.first_query = first - first_key;
    if (const Value mask = whole.mask)
      scoring.mask =
          slice_of_mask(slice_of_mask(mask, row_axis(mask), first, end), mask.rank() - 1, first_key, end_key);
    if (whole.kept) scoring.kept = slice_axis(own(whole.kept), whole.kept.rank() - 1, first_key, end_key);
    if (op.is(kAttention)) {
      bands.push_back(attention_in_primitives(own(in[0]), seen(in[1]), seen(in[2]), scoring));
      continue;
    }
    const Values gradients =
        attention_grad_in_primitives(own(in[0]), seen(in[1]), seen(in[2]), own(in[3]), scoring);
    bands.push_back(gradients[0]);
    for (size_t i = 0; i < shared.size(); ++i) {
      const Value part = placed_at(gradients[i + 1], first_key, keys);
      shared[i] = shared[i] ? shared[i] + part : part;
    }
  }
  const Value joined = concat(bands, row_axis(in[0]));
  return op.is(kAttention) ? Values{joined} : Values{joined, shared[0], shared[1]};
}

}  // namespace gradplan::passes

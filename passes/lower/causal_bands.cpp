#include "passes/lower/causal_bands.h"

#include <algorithm>

#include "ir/attention.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// Four bands skip three eighths of the scores. More would skip little more, and each needs its own kernels.
constexpr int64_t kMaxBands = 4;

int64_t row_axis(Value x) { return x.rank() - 2; }
int64_t rows_of(Value x) { return x.shape()[row_axis(x)]; }

Value padded_to(Value x, int64_t rows) {
  const Ints none(x.rank(), 0);
  Ints high = none;
  high[row_axis(x)] = rows - rows_of(x);
  return pad(x, none, high, none);
}

}  // namespace

std::optional<Values> in_causal_bands(const Op& op, const Settings& settings) {
  if (!op.is(kAttention) && !op.is(kAttentionGrad)) return std::nullopt;
  const Values& in = op.operands;
  Scoring scoring = scoring_of(op, in);
  const int64_t queries = rows_of(in[0]);
  const int64_t keys = rows_of(in[1]);
  const int64_t height =
      round_up(ceil_div(std::min(queries, keys), kMaxBands), settings.traits.min_band_rows);
  if (!scoring.causal || scoring.mask || height == 0 || queries < 2 * height || keys < 2 * height)
    return std::nullopt;

  Values bands;
  Values shared(2);  // The gradients of the keys and of the values.
  for (int64_t first = 0, end = 0; first < queries; first = end) {
    end = first + height < std::min(queries, keys) ? first + height : queries;
    const auto own = [&](Value x) { return slice_axis(x, row_axis(x), first, end); };
    const auto seen = [&](Value x) { return slice_axis(x, row_axis(x), 0, std::min(end, keys)); };
    scoring.first_query = first;
    if (op.is(kAttention)) {
      bands.push_back(attention_in_primitives(own(in[0]), seen(in[1]), seen(in[2]), scoring));
      continue;
    }
    const Values gradients =
        attention_grad_in_primitives(own(in[0]), seen(in[1]), seen(in[2]), own(in[3]), scoring);
    bands.push_back(gradients[0]);
    for (size_t i = 0; i < shared.size(); ++i) {
      const Value part = padded_to(gradients[i + 1], keys);
      shared[i] = shared[i] ? shared[i] + part : part;
    }
  }
  const Value joined = concat(bands, row_axis(in[0]));
  return op.is(kAttention) ? Values{joined} : Values{joined, shared[0], shared[1]};
}

}  // namespace gradplan::passes

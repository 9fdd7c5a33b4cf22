#pragma once

#include "ir/mix.h"

namespace gradplan::passes {

/// Winograd's minimal filtering: `outputs` results of a correlation with `taps` taps take `points` products,
///
///     y = results * ((filter * w) . (data * x)),
///
/// where x has `points` elements. It evaluates polynomials at that many points, infinity included.
struct Transforms {
  Transforms(int64_t output_count, int64_t tap_count);

  int64_t outputs;
  int64_t taps;
  int64_t points;
  ir::Matrix data;
  ir::Matrix filter;
  ir::Matrix results;
};

/// More points lose too many digits in f32.
constexpr int64_t kMaxWinogradPoints = 6;

}  // namespace gradplan::passes

#include "passes/winograd/transforms.h"

namespace gradplan::passes {
namespace {

using ir::Reals;

/// Pairs of opposite points share their sums. Those around 1 keep the matrices well conditioned, and with few
/// bits the data's and the results' matrices are exact.
Reals finite_points(int64_t points) {
  if (points == kMaxWinogradPoints) return {0, 0.75, -0.75, 1.5, -1.5};
  Reals some{0, 1, -1, 0.5};
  some.resize(points - 1);
  return some;
}

/// The coefficients, from the lowest power, of the product of (x - root) over all roots but `skipped`.
Reals polynomial(const Reals& roots, size_t skipped) {
  Reals coefficients(roots.size() + 1);
  coefficients[0] = 1;
  for (size_t i = 0; i < roots.size(); ++i) {
    if (i == skipped) continue;
    for (size_t power = roots.size(); power > 0; --power)
      coefficients[power] = coefficients[power - 1] - roots[i] * coefficients[power];
    coefficients[0] *= -roots[i];
  }
  return coefficients;
}

Reals powers(double point, int64_t count, double scale = 1) {
  Reals row;
  for (int64_t power = 0; power < count; ++power, scale *= point) row.push_back(scale);
  return row;
}

Reals at_infinity(int64_t count) {
  Reals row(count);
  row.back() = 1;
  return row;
}

}  // namespace

Transforms::Transforms(int64_t output_count, int64_t tap_count)
    : outputs(output_count), taps(tap_count), points(outputs + taps - 1) {
  const Reals roots = finite_points(points);
  ir::Matrix columns;
  for (size_t i = 0; i < roots.size(); ++i) {
    double value = 1;
    for (const double other : roots) value *= other != roots[i] ? roots[i] - other : 1;
    data.push_back(polynomial(roots, i));
    filter.push_back(powers(roots[i], taps, 1 / value));
    columns.push_back(powers(roots[i], outputs));
  }
  data.push_back(polynomial(roots, roots.size()));
  filter.push_back(at_infinity(taps));
  columns.push_back(at_infinity(outputs));
  results = ir::transposed(columns);
}

}  // namespace gradplan::passes

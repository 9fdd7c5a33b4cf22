#include "passes/winograd/correlation.h"

#include <algorithm>

namespace gradplan::passes {
namespace {

using namespace ir;

// The product reads the filters in panels of this many output channels, and the tiles in bands of at most
// this many. One panel's results for one band then stay in cache until they are transformed.
constexpr int64_t kPanel = 32;
constexpr int64_t kMaxBandTiles = 64;
// A weight's gradient goes down the tiles for a few channels at a time. The cotangent is stored in panels of
// this many, or the rows that it reads would crowd into a few of the cache's sets.
constexpr int64_t kCotangentPanel = 64;

/// `x` with its last two axes cut or padded to `sizes`, after `low` zeros.
Value fit(Value x, const Ints& low, const Ints& sizes) {
  const Ints none(x.rank(), 0);
  Ints before = none;
  Ints after = none;
  for (int64_t i = 0; i < 2; ++i) {
    x = slice_axis(x, 2 + i, 0, std::min(x.shape()[2 + i], sizes[i] - low[i]));
    before[2 + i] = low[i];
    after[2 + i] = sizes[i] - low[i] - x.shape()[2 + i];
  }
  return pad(x, before, after, none);
}

}  // namespace

Correlation::Correlation(const Op& op)
    : geometry(conv_geometry(op)), groups(geometry.groups), stride(geometry.stride[0]) {
  const bool sums = op.is(kConvWeightGrad);
  weight_shape = sums ? op.type().shape : op.operands[1].shape();
  result_shape = sums ? op.operands[1].shape() : op.type().shape;
  batch = result_shape[0];
  inputs = op.operands[0].shape()[1] / groups;
  outputs = result_shape[1] / groups;
  taps = ceil_div(weight_shape[2], stride);
  for (int64_t& padding : geometry.padding) padding = op.is(kConvInputGrad) ? taps - 1 - padding : padding;
}

TiledCorrelation::TiledCorrelation(const Op& op, int64_t side, Slabs slabs)
    : c_(op),
      slabs_(slabs),
      f_(side, c_.taps),
      rows_(c_.tiles_along(2, side)),
      columns_(c_.tiles_along(3, side)),
      panel_(c_.outputs % kPanel == 0 ? kPanel : c_.outputs) {}

/// Gives [points, points, groups, batch, rows, columns, stride, stride, inputs].
Value TiledCorrelation::transform_image(Value x) const {
  const int64_t s = c_.stride;
  const auto covered = [&](int64_t tiles) { return (tiles * f_.outputs + c_.taps - 1) * s; };
  x = fit(x, c_.geometry.padding, {covered(rows_), covered(columns_)});
  for (const int64_t axis : {2, 3}) x = window(x, axis, f_.points * s, f_.outputs * s);
  x = reshape(
      x, {x.shape()[0], c_.groups, c_.inputs / slabs_.taps, rows_, columns_, f_.points, s, f_.points, s});
  return mix(transpose(x, {5, 7, 1, 0, 3, 4, 6, 8, 2}), {0, 1}, f_.data);
}

/// Both give the elements of [groups, panels, points, points, terms, panel].
Value TiledCorrelation::transform_weight(Value weight) const {
  const int64_t s = c_.stride;
  weight = fit(weight, {0, 0}, {c_.taps * s, c_.taps * s});
  weight = reshape(weight, {c_.groups, c_.outputs / panel_, panel_, c_.inputs, c_.taps, s, c_.taps, s});
  // Only a plain transposition can use whole vectors on both sides.
  weight = mix(transpose(weight, {0, 1, 3, 4, 5, 6, 7, 2}));
  return mix(transpose(weight, {0, 1, 3, 5, 4, 6, 2, 7}), {2, 3}, f_.filter);
}

Value TiledCorrelation::transform_flipped_weight(Value weight) const {
  // The phases of a stride share one copy already.
  const bool was_copied = is_view_of_copy(weight);
  weight = transpose(weight, {0, 2, 3, 1});
  weight = reshape(was_copied ? weight : mix(weight),
                   {c_.groups, c_.inputs, c_.taps, c_.taps, c_.outputs / panel_, panel_});
  Matrix flipping = f_.filter;
  for (Reals& row : flipping) std::ranges::reverse(row);
  return mix(transpose(weight, {0, 4, 2, 3, 1, 5}), {2, 3}, flipping);
}

/// Gives [points, points, slabs, tiles, channels, taps], which the product reads where it lies.
Value TiledCorrelation::by_depth_tap(Value image) const {
  const int64_t in_plane = rows_ * columns_;
  const Shape slabs{f_.points, f_.points, slabs_.count, (slabs_.depth + slabs_.taps - 1) * in_plane,
                    c_.inputs / slabs_.taps};
  return window(reshape(image, slabs), 3, slabs_.taps, 1, in_plane);
}

Value TiledCorrelation::correlate(Value image, Value filters) const {
  const int64_t n = f_.points;
  const int64_t panels = c_.outputs / panel_;
  const int64_t all_rows = c_.batch / slabs_.count * rows_;
  int64_t band_rows = std::max<int64_t>(1, std::min(all_rows, kMaxBandTiles / columns_));
  while (all_rows % band_rows != 0) --band_rows;
  const int64_t bands = c_.batch * rows_ / band_rows;
  Value y;
  if (slabs_.taps == 1) {
    image = reshape(image, {n, n, c_.groups, bands, band_rows * columns_, c_.terms()});
    y = dot(image, reshape(filters, {c_.groups, panels, n, n, c_.terms(), panel_}), "abgrtc,gpabck->grpabtk");
  } else {
    const int64_t channels = c_.inputs / slabs_.taps;
    image = reshape(by_depth_tap(image),
                    {n, n, slabs_.count, bands / slabs_.count, band_rows * columns_, channels, slabs_.taps});
    y = dot(image, reshape(filters, {panels, n, n, slabs_.taps, channels, panel_}),
            "absrtcw,pabwck->srpabtk");
  }
  y = reshape(y, {c_.groups, bands, panels, n, n, band_rows, columns_, panel_});
  y = mix(transpose(y, {1, 5, 3, 6, 4, 0, 2, 7}), {2, 4}, f_.results);
  y = reshape(y, {c_.batch, rows_ * f_.outputs, columns_ * f_.outputs, c_.result_shape[1]});
  return fit(transpose(y, {0, 3, 1, 2}), {0, 0}, {c_.result_shape[2], c_.result_shape[3]});
}

Value TiledCorrelation::weight_gradient(Value image, Value dy) const {
  const int64_t n = f_.points;
  const int64_t m = f_.outputs;
  const int64_t s = c_.stride;
  const int64_t panel = slabs_.taps == 1 && c_.outputs % kCotangentPanel == 0 ? kCotangentPanel : c_.outputs;
  dy = reshape(fit(dy, {0, 0}, {rows_ * m, columns_ * m}),
               {c_.batch, c_.result_shape[1] / panel, panel, rows_, m, columns_, m});
  dy = mix(transpose(dy, {4, 6, 1, 0, 3, 5, 2}), {0, 1}, transposed(f_.results));
  Value sums;
  if (slabs_.taps == 1) {
    image = reshape(image, {n, n, c_.groups, c_.tiles(m), c_.terms()});
    dy = reshape(dy, {n, n, c_.groups, c_.outputs / panel, c_.tiles(m), panel});
    sums = dot(dy, image, "abgptk,abgtc->abgpkc");
  } else {
    dy = reshape(dy, {n, n, slabs_.count, c_.tiles(m) / slabs_.count, c_.outputs});
    sums = dot(dy, by_depth_tap(image), "abstk,abstcw->abkwc");
  }
  sums = transpose(reshape(sums, {n, n, c_.groups, c_.outputs, s, s, c_.inputs}), {2, 3, 0, 4, 1, 5, 6});
  const Value taps = mix(transpose(mix(sums, {2, 4}, transposed(f_.filter)), {0, 1, 6, 2, 3, 4, 5}));
  return fit(reshape(taps, {c_.weight_shape[0], c_.inputs, c_.taps * s, c_.taps * s}), {0, 0},
             {c_.weight_shape[2], c_.weight_shape[3]});
}

}  // namespace gradplan::passes

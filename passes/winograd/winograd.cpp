#include "passes/winograd/winograd.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "ir/axes.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/cost.h"
#include "passes/simplify/simplify.h"
#include "passes/winograd/transforms.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// The product reads the filters in panels of this many output channels, and the tiles in bands of at most
// this many. One panel's results for one band then stay in cache until they are transformed.
constexpr int64_t kPanel = 32;
constexpr int64_t kMaxBandTiles = 64;
constexpr int64_t kMinChannels = 8;
// The time to transform one element, and how often it moves: it is written, which reads its line, and then
// read.
constexpr double kTransformTime = 24;
constexpr double kPasses = 3;
constexpr double kMinGain = 1.15;

/// Any of the three convolutions as a correlation of an image with filters, group by group.
struct Correlation {
  explicit Correlation(const Op& op)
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

  int64_t tiles_along(int64_t axis, int64_t side) const { return ceil_div(result_shape[axis], side); }
  int64_t tiles(int64_t side) const { return batch * tiles_along(2, side) * tiles_along(3, side); }
  int64_t terms() const { return stride * stride * inputs; }

  ConvGeometry geometry;
  int64_t groups;
  int64_t stride;
  Shape weight_shape;
  Shape result_shape;
  int64_t batch = 0;
  int64_t inputs = 0;   ///< Channels of a group.
  int64_t outputs = 0;  ///< Likewise.
  int64_t taps = 0;     ///< Of one phase of the stride.
};

bool is_eligible(const Op& op) {
  if (op.def->kind != OpKind::contraction || op.is(kDot) || op.type().rank() != 4) return false;
  const Correlation c(op);
  return c.geometry.stride[1] == c.stride && c.stride <= 2 && c.geometry.dilation == Ints{1, 1} &&
         c.weight_shape[2] == c.weight_shape[3] && c.taps >= 2 && c.taps < kMaxWinogradPoints &&
         (c.stride == 1 || !op.is(kConvInputGrad)) &&
         op.operands[0].type().elements() < kMaxElements / 1024 &&
         op.operands[1].type().elements() < kMaxElements / 1024 &&
         op.type().elements() < kMaxElements / 1024 &&
         std::ranges::all_of(
             c.geometry.padding,
             [&](int64_t padding) { return padding >= 0 && padding < c.weight_shape[2]; });
}

/// The side of a tile of results, or 0 if the direct convolution is as fast. `sharing` convolutions use the
/// same filters.
int64_t choose_side(const Op& op, double sharing, const Settings& settings) {
  const Correlation c(op);
  const auto moved = [&](double elements) {
    const double bytes = elements * static_cast<double>(byte_size(op.type().dtype));
    return bytes * settings.traits.byte_time * (bytes <= settings.traits.cache_bytes ? kCachedShare : 1);
  };
  const auto filters = static_cast<double>(element_count(c.weight_shape));
  double best =
      settings.forces_rewrites ? HUGE_VAL : (arithmetic_time(op) + kPasses * moved(filters)) / kMinGain;
  int64_t best_side = 0;
  if (!settings.forces_rewrites && std::min(c.inputs, c.outputs) < kMinChannels) return 0;
  for (int64_t side = 2; side + c.taps - 1 <= kMaxWinogradPoints; ++side) {
    const auto planes = static_cast<double>(c.groups * (side + c.taps - 1) * (side + c.taps - 1));
    const auto tiles = static_cast<double>(c.tiles(side));
    const double data = planes * tiles * static_cast<double>(c.terms());
    const double results = planes * tiles * static_cast<double>(c.outputs);
    const double points = planes * static_cast<double>(c.terms() * c.outputs);
    const double time = 2 * points * tiles + kTransformTime * (data + results + points / sharing) +
                        kPasses * moved(data) + moved(results) + moved(points) +
                        (2 * moved(points) + kPasses * moved(filters)) / sharing;
    if (time >= best) continue;
    best = time;
    best_side = side;
  }
  return best_side;
}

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

class Winograd {
 public:
  Winograd(const Op& op, int64_t side)
      : c_(op),
        f_(side, c_.taps),
        rows_(c_.tiles_along(2, side)),
        columns_(c_.tiles_along(3, side)),
        panel_(c_.outputs % kPanel == 0 ? kPanel : c_.outputs) {}

  Value convolve(Value x, Value weight) const {
    const int64_t s = c_.stride;
    weight = fit(weight, {0, 0}, {c_.taps * s, c_.taps * s});
    weight = reshape(weight, {c_.groups, c_.outputs / panel_, panel_, c_.inputs, c_.taps, s, c_.taps, s});
    // Only a plain transposition can use whole vectors on both sides.
    weight = mix(transpose(weight, {0, 1, 3, 4, 5, 6, 7, 2}));
    return correlate(x, mix(transpose(weight, {0, 1, 3, 5, 4, 6, 2, 7}), {2, 3}, f_.filter));
  }

  Value input_gradient(Value dy, Value weight) const {
    // The phases of a stride share one copy already.
    const bool was_copied = is_view_of_copy(weight);
    weight = transpose(weight, {0, 2, 3, 1});
    weight = reshape(was_copied ? weight : mix(weight),
                     {c_.groups, c_.inputs, c_.taps, c_.taps, c_.outputs / panel_, panel_});
    Matrix flipping = f_.filter;
    for (Reals& row : flipping) std::ranges::reverse(row);
    return correlate(dy, mix(transpose(weight, {0, 4, 2, 3, 1, 5}), {2, 3}, flipping));
  }

  Value weight_gradient(Value x, Value dy) const {
    const int64_t n = f_.points;
    const int64_t m = f_.outputs;
    const int64_t s = c_.stride;
    const Value data = reshape(transform_image(x), {n, n, c_.groups, c_.tiles(m), c_.terms()});
    dy = reshape(fit(dy, {0, 0}, {rows_ * m, columns_ * m}),
                 {c_.batch, c_.groups, c_.outputs, rows_, m, columns_, m});
    dy = mix(transpose(dy, {4, 6, 1, 0, 3, 5, 2}), {0, 1}, transposed(f_.results));
    Value sums = dot(reshape(dy, {n, n, c_.groups, c_.tiles(m), c_.outputs}), data, "abgtk,abgtc->abgkc");
    sums = transpose(reshape(sums, {n, n, c_.groups, c_.outputs, s, s, c_.inputs}), {2, 3, 0, 4, 1, 5, 6});
    const Value taps = mix(transpose(mix(sums, {2, 4}, transposed(f_.filter)), {0, 1, 6, 2, 3, 4, 5}));
    return fit(reshape(taps, {c_.weight_shape[0], c_.inputs, c_.taps * s, c_.taps * s}), {0, 0},
               {c_.weight_shape[2], c_.weight_shape[3]});
  }

 private:
  /// Gives [points, points, groups, batch, rows, columns, stride, stride, inputs].
  Value transform_image(Value x) const {
    const int64_t s = c_.stride;
    const auto covered = [&](int64_t tiles) { return (tiles * f_.outputs + c_.taps - 1) * s; };
    x = fit(x, c_.geometry.padding, {covered(rows_), covered(columns_)});
    for (const int64_t axis : {2, 3}) x = window(x, axis, f_.points * s, f_.outputs * s);
    x = reshape(x, {c_.batch, c_.groups, c_.inputs, rows_, columns_, f_.points, s, f_.points, s});
    return mix(transpose(x, {5, 7, 1, 0, 3, 4, 6, 8, 2}), {0, 1}, f_.data);
  }

  /// `filters` has the elements of [groups, panels, points, points, terms, panel].
  Value correlate(Value x, Value filters) const {
    const int64_t n = f_.points;
    const int64_t panels = c_.outputs / panel_;
    int64_t band_rows = std::max<int64_t>(1, std::min(c_.batch * rows_, kMaxBandTiles / columns_));
    while (c_.batch * rows_ % band_rows != 0) --band_rows;
    const int64_t bands = c_.batch * rows_ / band_rows;
    const Value data =
        reshape(transform_image(x), {n, n, c_.groups, bands, band_rows * columns_, c_.terms()});
    Value y =
        dot(data, reshape(filters, {c_.groups, panels, n, n, c_.terms(), panel_}), "abgrtc,gpabck->grpabtk");
    y = reshape(y, {c_.groups, bands, panels, n, n, band_rows, columns_, panel_});
    y = mix(transpose(y, {1, 5, 3, 6, 4, 0, 2, 7}), {2, 4}, f_.results);
    y = reshape(y, {c_.batch, rows_ * f_.outputs, columns_ * f_.outputs, c_.result_shape[1]});
    return fit(transpose(y, {0, 3, 1, 2}), {0, 0}, {c_.result_shape[2], c_.result_shape[3]});
  }

  Correlation c_;
  Transforms f_;
  int64_t rows_;
  int64_t columns_;
  int64_t panel_;
};

}  // namespace

void use_winograd(Function& function, const Settings& settings) {
  if (!settings.memory.allows_winograd || (!settings.traits.gains_from_winograd && !settings.forces_rewrites))
    return;
  std::map<std::pair<const OpDef*, const Op*>, double> uses;
  const auto uses_of_filters = [&](const Op& op) -> double& {
    return uses[{op.def, op.is(kConvWeightGrad) ? &op : &op.operands[1].op()}];
  };
  for (const Op* op : all_ops(function.body)) {
    if (is_eligible(*op)) ++uses_of_filters(*op);
  }
  bool has_changed = false;
  rewrite(function, [&](Rewriter&, const Op& old, const Values& operands) -> std::optional<Values> {
    const int64_t side = is_eligible(old) ? choose_side(old, uses_of_filters(old), settings) : 0;
    if (side == 0) return std::nullopt;
    has_changed = true;
    const auto build = old.is(kConv)            ? &Winograd::convolve
                       : old.is(kConvInputGrad) ? &Winograd::input_gradient
                                                : &Winograd::weight_gradient;
    return Values{(Winograd(old, side).*build)(operands[0], operands[1])};
  });
  if (has_changed) simplify(function);
}

}  // namespace gradplan::passes

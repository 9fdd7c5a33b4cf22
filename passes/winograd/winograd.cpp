#include "passes/winograd/winograd.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "ir/axes.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "ir/tables.h"
#include "passes/cost.h"
#include "passes/lower/mix_precision.h"
#include "passes/memory/dimensions.h"
#include "passes/winograd/correlation.h"
#include "passes/winograd/planes.h"

namespace gradplan::passes {
namespace {

using namespace ir;

constexpr int64_t kMaxTrips = 256;
// The time to transform one element, and how often it moves: it is written, which reads its line, and then
// read.
constexpr double kTransformTime = 24;
constexpr double kPasses = 3;
// Of an image, with the usual tiles of 4 by 4.
constexpr double kTransformedSize = 2.25;

bool is_eligible(const Op& op) {
  if (op.def->kind != OpKind::contraction || op.is(kDot) || op.type().rank() != 4) return false;
  if (op.attributes.integer("winograd") == 0) return false;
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

/// A direct convolution in bf16 may do two products at a time. Transformed operands have no narrow type.
double direct_speed_of(const Op& op, const Settings& settings) {
  return settings.traits.has_narrow_products && unwidened(op.operands[1]).dtype() == DType::bf16 ? 2 : 1;
}

/// The side of a tile of results, or 0 if the direct convolution is as fast. `sharing` convolutions use the
/// same filters. Of the op's image, only the share `distinct` is transformed, and that must first be gathered
/// if it is not all.
int64_t choose_side(const Op& op, double sharing, double direct_speed, const Settings& settings,
                    double distinct = 1) {
  const Correlation c(op);
  const auto moved = [&](double elements) {
    return move_time(elements * static_cast<double>(byte_size(op.type().dtype)), settings.traits);
  };
  const auto filters = static_cast<double>(element_count(c.weight_shape));
  const double gathering = distinct < 1 ? distinct * bytes_of(op.operands[0]) * settings.traits.byte_time : 0;
  double best =
      (arithmetic_time(op) / direct_speed + kPasses * moved(filters)) / settings.traits.min_winograd_gain -
      gathering;
  int64_t best_side = 0;
  if (std::min(c.inputs, c.outputs) < settings.traits.min_winograd_channels) return 0;
  for (int64_t side = 2; side + c.taps - 1 <= kMaxWinogradPoints; ++side) {
    const auto planes = static_cast<double>(c.groups * (side + c.taps - 1) * (side + c.taps - 1));
    const auto tiles = static_cast<double>(c.tiles(side));
    const double data = distinct * planes * tiles * static_cast<double>(c.terms());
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

/// The fewest allowed parts of a batch that bring `bytes` into cache, or else the most that there can be.
int64_t trips_to_fit(double bytes, int64_t batch, const Settings& settings,
                     const std::function<bool(int64_t)>& allows) {
  int64_t trips = 1;
  for (int64_t count = 2; count <= std::min(batch, kMaxTrips) &&
                          bytes > settings.traits.cache_bytes * static_cast<double>(trips);
       ++count) {
    if (allows(count)) trips = count;
  }
  return trips;
}

/// Puts a convolution in a loop over its batch if its transformed images would be large.
std::optional<Values> in_chunks(const Op& op, const Values& operands, const Settings& settings) {
  if (!is_eligible(op) || choose_side(op, 1, direct_speed_of(op, settings), settings) == 0)
    return std::nullopt;
  const Correlation c(op);
  const bool sums = op.is(kConvWeightGrad);
  const double bytes = std::max(bytes_of(operands[0]), bytes_of(sums ? operands[1] : op.result()));
  const int64_t trips =
      trips_to_fit(bytes, c.batch, settings, [&](int64_t count) { return c.batch % count == 0; });
  if (trips == 1) return std::nullopt;
  Builder& builder = operands[0].builder();
  const Dimension batch = sums ? Dimension{kWhole, {0, 0}} : Dimension{0, {0, kWhole}};
  const auto body = [&](const Values& in) {
    const Value part =
        build_chunk(builder, op, batch, sums ? Values{in[1], in[2]} : Values{in[0], operands[1]}, trips, {});
    part->is_recomputed = op.result()->is_recomputed;
    return Values{sums ? in[0] + part : part};
  };
  return sums ? chunked(builder, trips, {constant(builder, op.type(), 0.0)}, operands, {0, 0}, body)
              : chunked(builder, trips, {}, {operands[0]}, {0, 0}, body);
}

/// The ops from `first_new` on stand for `old`.
void mark_like(const Op& old, const Block& block, size_t first_new) {
  for (size_t i = first_new; old.result()->is_recomputed && i < block.size(); ++i) mark_recomputed(*block[i]);
}

bool is_volume(const Op& op) { return ByPlanes::takes(op) && op.attributes.integer("winograd") != 0; }

/// Does a 3-D convolution on so few planes at a time that their transforms stay in cache.
std::optional<Values> by_planes(const Op& op, const Values& operands, const Settings& settings) {
  if (!is_volume(op) || op.operands[0].type().elements() >= kMaxElements / 1024 / 1024) return std::nullopt;
  const ByPlanes planes(op, operands);
  const double bytes = kTransformedSize * bytes_of(operands[0]);
  const int64_t trips =
      trips_to_fit(bytes, planes.planes(), settings, [&](int64_t count) { return planes.allows(count); });
  const Op& sample = planes.sample(trips);
  const auto [count, depth, taps] = planes.slabs(trips);
  if (!is_eligible(sample) || operands[0].shape()[1] < settings.traits.min_winograd_channels)
    return std::nullopt;
  const int64_t side = choose_side(sample, op.is(kConvWeightGrad) ? 1 : static_cast<double>(trips),
                                   direct_speed_of(op, settings), settings,
                                   static_cast<double>(depth + taps - 1) / static_cast<double>(depth * taps));
  if (side == 0) return std::nullopt;
  const Block& block = operands[0].builder().block();
  const size_t first_new = block.size();
  const Value result = planes.build(trips, side);
  mark_like(op, block, first_new);
  return Values{result};
}

class Rewrite {
 public:
  Rewrite(const Function& function, const Settings& settings) : settings_(settings) {
    std::vector<std::pair<const Op*, double>> found;
    collect(function.body, 1, found);
    std::map<std::pair<const OpDef*, const Op*>, double> sharing;
    for (const auto& [op, runs] : found) sharing[{op->def, &op->operands[1].op()}] += runs;
    for (const auto& [op, runs] : found) {
      const int64_t side =
          choose_side(*op, op->is(kConvWeightGrad) ? 1 : sharing[{op->def, &op->operands[1].op()}],
                      direct_speed_of(*op, settings), settings);
      if (side > 0) sides_[op] = side;
    }
  }

  bool is_needed() const { return !sides_.empty(); }

  std::optional<Values> operator()(Rewriter& rewriter, const Op& old, const Values& operands) {
    if (is_loop(old)) transform_captured_weights(rewriter, old);
    if (!sides_.contains(&old)) return std::nullopt;
    const Block& block = rewriter.builder().block();
    const size_t first_new = block.size();
    const TiledCorrelation tiled(old, sides_[&old]);
    const Value image = image_of(old, operands[0]);
    const Value result = old.is(kConvWeightGrad) ? tiled.weight_gradient(image, operands[1])
                                                 : tiled.correlate(image, filters_of(old, operands[1]));
    mark_like(old, block, first_new);
    return Values{result};
  }

 private:
  /// Lists the eligible ops, and how often each runs on one weight.
  void collect(const Block& block, double trips, std::vector<std::pair<const Op*, double>>& found) const {
    IdSet own;
    for (const auto& op : block) {
      own.insert(*op);
      if (is_loop(*op)) collect(op->regions[0], static_cast<double>(op->attributes.integer("trips")), found);
      if (is_eligible(*op)) found.emplace_back(op.get(), own.contains(op->operands[1].op()) ? 1 : trips);
    }
  }

  void transform_captured_weights(Rewriter& rewriter, const Op& loop) {
    const Values captured = captured_by(loop);
    for (const Op* op : all_ops(loop.regions[0])) {
      if (!sides_.contains(op) || op->is(kConvWeightGrad) || !contains(captured, op->operands[1])) continue;
      rewriter.builder().location = op->location;
      filters_of(*op, rewriter[op->operands[1]]);
    }
    rewriter.builder().location = loop.location;
  }

  /// Builds a transform of `operand`, unless an equal one is in scope.
  Value shared(Value operand, const Ints& form, const std::function<Value()>& build) {
    Builder& builder = operand.builder();
    auto& [value, block] = transforms_[{operand.operator->(), form}];
    if (!value || !contains(builder.open_blocks(), block))
      std::tie(value, block) = std::pair(build(), &builder.block());
    return value;
  }

  Value filters_of(const Op& op, Value weight) {
    const TiledCorrelation tiled(op, sides_[&op]);
    const Correlation c(op);
    return shared(weight, {op.is(kConv) ? 0 : 1, sides_[&op], c.stride, c.groups}, [&] {
      return op.is(kConv) ? tiled.transform_weight(weight) : tiled.transform_flipped_weight(weight);
    });
  }

  /// A large one is not kept for the weight gradient: it is over twice the image's size, and as quick to make
  /// again as to fetch.
  Value image_of(const Op& op, Value x) {
    const Correlation c(op);
    const auto build = [&] { return TiledCorrelation(op, sides_[&op]).transform_image(x); };
    if (bytes_of(x) > settings_.traits.cache_bytes / 4) return build();
    return shared(x,
                  {sides_[&op], c.taps, c.stride, c.groups, c.geometry.padding[0], c.geometry.padding[1],
                   c.result_shape[2], c.result_shape[3]},
                  build);
  }

  const Settings& settings_;
  std::unordered_map<const Op*, int64_t> sides_;
  std::map<std::pair<const Result*, Ints>, std::pair<Value, const Block*>> transforms_;
};

}  // namespace

void use_winograd(Function& function, const Settings& settings) {
  if (!settings.memory.allows_winograd) return;
  if (std::ranges::any_of(all_ops(function.body), [](const Op* op) { return is_volume(*op); })) {
    rewrite(function, [&](Rewriter&, const Op& old, const Values& operands) {
      return by_planes(old, operands, settings);
    });
  }
  if (!Rewrite(function, settings).is_needed()) return;
  rewrite(function, [&](Rewriter&, const Op& old, const Values& operands) {
    return in_chunks(old, operands, settings);
  });
  Rewrite rule(function, settings);
  rewrite(function, std::ref(rule));
}

}  // namespace gradplan::passes

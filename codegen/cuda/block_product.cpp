#include "codegen/cuda/block_product.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "codegen/cuda/image_window.h"
#include "codegen/kernel/loops.h"
#include "ir/axes.h"

namespace gradplan::codegen::cuda {
namespace {

using ir::Ints;

constexpr int64_t kMinSide = 16;
constexpr int64_t kMaxSide = 256;
// The accumulators then take 64 registers of each of 256 threads.
constexpr int64_t kMaxResultBytes = 64 << 10;
// One mma takes this much of a row of terms.
constexpr int64_t kMinTermBytes = 32;
constexpr int64_t kMaxTermBytes = 128;
constexpr int64_t kMaxStepBytes = 20 << 10;
constexpr int64_t kSectorBytes = 32;
constexpr int64_t kMaxParts = 512;
constexpr double kSharedBytesPerCycle = 128;
// Parts take memory and lose the epilogue, so they must gain this much.
constexpr double kSplitMargin = 1.1;
constexpr double kUncachedPasses = 3;
constexpr double kBarrierTime = 30;
constexpr int64_t kSchedulers = 4;
// A window is smallest if it is about square, and reads best if it is wide. These widths are tried.
constexpr std::array<int64_t, 2> kWindowWidths{16, 64};
constexpr int64_t kMinWindowWidth = 7;
constexpr int64_t kMaxWindowTaps = 9;
constexpr int64_t kMinWindowRows = 64;

int64_t distance(const Index& address, int64_t axis) {
  return std::abs(stride_along(address, axis).value_or(0));
}

/// A contraction's axes by what they are to a matrix product.
struct Roles {
  Ints batch;
  std::array<Ints, 2> own;  ///< To one factor.
  Ints terms;
};

Roles roles_of(Program& program, const Stage& stage) {
  const std::array addresses{program.address(factor_of(stage, 0)), program.address(factor_of(stage, 1))};
  const auto follows = [&](size_t factor, int64_t axis) {
    return depends_on_axis(factor_of(stage, factor), axis);
  };
  Roles roles;
  for (int64_t axis = 0; axis < std::ssize(stage.axes); ++axis) {
    (stage.axes[axis].reduced               ? roles.terms
     : follows(0, axis) && follows(1, axis) ? roles.batch
                                            : roles.own.at(follows(1, axis) ? 1 : 0))
        .push_back(axis);
  }
  const auto step = [&](size_t factor, int64_t axis) {
    return distance(addresses.at(factor), axis) != 0 ? distance(addresses.at(factor), axis) : INT64_MAX;
  };
  for (size_t factor = 0; factor < 2; ++factor)
    std::ranges::stable_sort(roles.own.at(factor), std::greater<>(),
                             [&](int64_t axis) { return step(factor, axis); });
  // If the factors' layouts suggest different orders of the terms, the larger factor decides.
  const auto bytes = [&](size_t factor) { return program.buffers[factor_of(stage, factor)->number].bytes(); };
  const size_t larger = bytes(0) >= bytes(1) ? 0 : 1;
  std::ranges::stable_sort(roles.terms, std::greater<>(), [&](int64_t axis) {
    return std::pair(std::min(step(0, axis), step(1, axis)), step(larger, axis));
  });
  return roles;
}

int64_t positions_in(const Stage& stage, const Ints& axes) {
  int64_t count = 1;
  for (const int64_t axis : axes) count *= stage.axes[axis].extent;
  return count;
}

/// Finds the block shape that covers some axes in the fewest pieces of a given capacity.
class Cutter {
 public:
  struct Cut {
    Ints shape;  ///< From the innermost axis.
    int64_t pieces = 1;
  };

  /// The block shape of the innermost axis is a multiple of `unit` up to `most`, and at least `least` if the
  /// axis is.
  Cutter(const Stage& stage, const Ints& axes, int64_t unit, int64_t least, int64_t most)
      : unit_(unit), least_(least), most_(most) {
    for (const int64_t axis : std::views::reverse(axes)) extents_.push_back(stage.axes[axis].extent);
  }

  const Cut& cut(int64_t capacity, size_t first = 0) {
    const auto [known, is_new] = cuts_.try_emplace({first, capacity});
    Cut& best = known->second;
    if (!is_new || first == extents_.size()) return best;
    const int64_t extent = extents_[first];
    const int64_t unit = first == 0 ? unit_ : 1;
    const int64_t largest = std::min({round_up(extent, unit), capacity, first == 0 ? most_ : capacity});
    best.pieces = INT64_MAX;
    for (int64_t size = largest; size >= (first == 0 ? std::min(least_, largest) : 1); size -= unit) {
      if (size != largest && extent % size != 0 && size != power_of_two_for(size)) continue;
      const Cut& rest = cut(capacity / size, first + 1);
      if (ceil_div(extent, size) * rest.pieces >= best.pieces) continue;
      best = {{size}, ceil_div(extent, size) * rest.pieces};
      best.shape.insert(best.shape.end(), rest.shape.begin(), rest.shape.end());
    }
    return best;
  }

 private:
  Ints extents_;
  int64_t unit_;
  int64_t least_;
  int64_t most_;
  std::map<std::pair<size_t, int64_t>, Cut> cuts_;
};

class Chooser {
 public:
  Chooser(Program& program, const Stage& stage, const Machine& machine, double split_price)
      : program_(program),
        stage_(stage),
        machine_(machine),
        split_price_(split_price),
        roles_(roles_of(program, stage)),
        dtype_(factor_of(stage, 0)->dtype),
        result_(program.address(stage.stores[0].buffer, stage.stores[0].indices)) {}

  std::vector<Tiling> rank() {
    // The columns are contiguous in the result.
    const size_t row_factor = least_step(roles_.own[0]) < least_step(roles_.own[1]) ? 1 : 0;
    BlockProduct product{
        .rows = {roles_.own.at(row_factor)},
        .columns = {roles_.own.at(1 - row_factor)},
        .terms = {roles_.terms},
        .row_factor = row_factor,
        .precision = machine_.precision_of(dtype_, stage_.as<Contraction>()->is_convolution)};
    std::vector<Tiling> tilings;
    std::vector<BlockProduct::Slide> slides;
    // Without tensor cores, the multiplications take far longer than the copies.
    if (product.precision != Precision::f32)
      slides = find_slides(program_, stage_, factor_of(stage_, row_factor), product.rows.axes, roles_.terms);
    for (BlockProduct windowed = product;
         !slides.empty() && std::ssize(windowed.slides) != machine_.window_axes; slides.pop_back()) {
      windowed.slides.insert(windowed.slides.begin(), slides.back());
      std::erase(windowed.terms.axes, slides.back().tap_axis);
      if (windowed.taps() > kMaxWindowTaps) break;
      if (machine_.window_axes > 0) tilings.clear();
      for (const int64_t width : kWindowWidths) add_tilings(windowed, width, tilings);
    }
    if (machine_.window_axes < 0 || tilings.empty()) add_tilings(product, kMaxSide, tilings);
    std::ranges::stable_sort(tilings, {}, &Tiling::time);
    return tilings;
  }

 private:
  void add_tilings(BlockProduct product, int64_t widest_rows, std::vector<Tiling>& tilings) {
    std::array cutters{cutter_of(product.rows, widest_rows), cutter_of(product.columns),
                       cutter_of(product.terms)};
    for (const auto& [height, width, depth] :
         machine_.product_shape ? std::vector{*machine_.product_shape} : product_shapes(dtype_)) {
      if (!product.slides.empty() && height < kMinWindowRows) continue;
      product.rows.size = height;
      product.columns.size = width;
      product.terms.size = depth;
      Ints shape(stage_.axes.size(), 1);
      for (size_t i = 0; const BlockProduct::Side* side : {&product.rows, &product.columns, &product.terms}) {
        auto axis = side->axes.rbegin();
        for (const int64_t size : cutters.at(i++).cut(side->size).shape) shape[*axis++] = size;
      }
      for (const BlockProduct::Slide& slide : product.slides) shape[slide.tap_axis] = slide.taps;
      const int64_t steps = cutters[2].cut(depth).pieces;
      const int64_t blocks =
          positions_in(stage_, roles_.batch) * cutters[0].cut(height).pieces * cutters[1].cut(width).pieces;
      const int64_t bytes = step_bytes(product, shape, dtype_);
      arrange(product, steps, bytes);
      if (std::min(product.slots, steps) * bytes > kMaxSharedBytes) continue;
      Tiling& tiling = tilings.emplace_back(Tiling{product, shape, 1, INFINITY});
      for (int64_t parts = 1; parts <= (split_price_ != kNeverSplit ? std::min(steps, kMaxParts) : 1);
           parts *= 2) {
        const auto [in_steps, estimate] = time(product, shape, blocks, steps, parts);
        if (estimate < tiling.time)
          std::tie(tiling.time, tiling.time_in_steps, tiling.parts) = std::tuple(estimate, in_steps, parts);
      }
    }
  }

  int64_t least_step(const Ints& axes) const {
    int64_t least = INT64_MAX;
    for (const int64_t axis : axes) least = std::min(least, distance(result_, axis));
    return least;
  }

  Cutter cutter_of(const BlockProduct::Side& side, int64_t most = kMaxSide) const {
    int64_t unit = 1;
    int64_t least = 1;
    if (side.axes.empty()) return {stage_, side.axes, unit, least, most};
    const int64_t inner = side.axes.back();
    Ints shape(stage_.axes.size(), 1);
    shape[inner] = kVectorBytes;
    for (size_t i = 0; i < 2; ++i) {
      unit = std::max(unit, copied_vector(program_, stage_, shape, factor_of(stage_, i), inner).lanes);
      if (distance(program_.address(factor_of(stage_, i)), inner) == 1)
        least = kSectorBytes / byte_size(dtype_);
    }
    // A window's lines must follow each other for as many as a warp reads at once.
    if (most < kMaxSide) least = std::max(least, kMinWindowWidth);
    if (distance(result_, inner) == 1) least = std::max(least, kMinSide);
    return {stage_, side.axes, unit, least, most};
  }

  /// Gives each warp a tile that is as square as can be.
  void arrange(BlockProduct& product, int64_t steps, int64_t step_bytes) const {
    const int64_t area = product.rows.size * product.columns.size;
    // A window's steps are long, so fewer warps with larger tiles hide the copies as well, and read less.
    const int64_t large_bytes = product.slides.empty() ? kMaxResultBytes / 2 : 2 * kMaxResultBytes;
    const int64_t warps = area * byte_size(stage_.stores[0].value->dtype) >= large_bytes
                              ? 2 * kSchedulers
                              : std::min(area / (kMinSide * kMinSide), kSchedulers);
    product.row_warps = product.column_warps = 1;
    while (product.row_warps * product.column_warps < warps) {
      const bool is_tall =
          product.rows.size / product.row_warps >= product.columns.size / product.column_warps;
      (is_tall ? product.row_warps : product.column_warps) *= 2;
    }
    // Tensor cores finish a step sooner, so they need more of them on the way.
    const int64_t most = product.precision == Precision::f32 ? 3 : 4;
    product.slots = std::clamp<int64_t>(std::min(steps, most * kMaxStepBytes / step_bytes), 2, most);
  }

  /// That of the steps alone, and all of it.
  std::pair<double, double> time(const BlockProduct& product, const Ints& shape, int64_t blocks,
                                 int64_t steps, int64_t parts) const {
    const auto real = [](int64_t count) { return static_cast<double>(count); };
    const double height = real(product.rows.size);
    const double width = real(product.columns.size);
    const double depth_bytes = real(product.terms.size * byte_size(dtype_));
    const double warps = real(product.row_warps * product.column_warps);
    // The last wave counts for half of what it leaves idle: other streams may use that, and GPUs differ.
    const double share = real(blocks) * real(parts) / real(machine_.multiprocessors);
    const double waves = std::max((share + std::ceil(share)) / 2, 1.0);
    const int64_t bytes = std::min(product.slots, steps) * step_bytes(product, shape, dtype_);
    const double resident = std::min({waves, 4 * kSchedulers / warps, real(machine_.shared_bytes / bytes)});

    const double taps = real(product.taps());
    const double multiplying = taps * height * width * real(product.terms.size) /
                               machine_.products_per_cycle(dtype_, stage_.as<Contraction>()->is_convolution) *
                               std::max(1.0, kSchedulers / (warps * resident));
    // Without tensor cores, a warp's lanes share what they read less well.
    const double sharing = taps * (height * real(product.column_warps) + width * real(product.row_warps)) *
                           depth_bytes / kSharedBytesPerCycle * (product.precision == Precision::f32 ? 2 : 1);
    // A short row of a tile still takes a whole line's time.
    const double lines = product.slides.empty() ? height : real(window_lines(product, shape));
    const double loading =
        (lines + taps * width) * std::max(depth_bytes, 2.0 * kSectorBytes) / machine_.bytes_per_cycle;
    const double waiting = machine_.latency / real(product.slots - 1) / resident;
    const double step =
        std::max({multiplying, sharing, loading, waiting}) + (sharing + loading) / 4 + kBarrierTime;

    const double result_size = real(byte_size(stage_.stores[0].value->dtype));
    const double ends =
        height * width * result_size / machine_.bytes_per_cycle + 2 * machine_.latency / resident;
    const double partial_bytes = real(blocks) * height * width * real(parts) * result_size;
    // Parts that outgrow the cache go to memory and back.
    const double passes = partial_bytes > machine_.traits.cache_bytes ? kUncachedPasses : 1;
    const double summing =
        machine_.launch_time + machine_.latency +
        split_price_ * passes * partial_bytes / machine_.bytes_per_cycle / real(machine_.multiprocessors);
    const double in_steps = waves * real(ceil_div(steps, parts)) * step;
    return {in_steps,
            parts > 1 ? (in_steps + waves * ends) * kSplitMargin + summing : in_steps + waves * ends};
  }

  Program& program_;
  const Stage& stage_;
  const Machine& machine_;
  double split_price_;
  Roles roles_;
  DType dtype_;
  Index result_;
};

}  // namespace

const Expr* load_of(const Expr* factor) {
  return factor->kind == Expr::Kind::apply ? factor->operands[0] : factor;
}

std::vector<ProductShape> product_shapes(DType operands) {
  const int64_t max_area = kMaxResultBytes / byte_size(DType::f32) / (operands == DType::f64 ? 4 : 1);
  std::vector<ProductShape> shapes;
  for (int64_t height = kMinSide; height <= kMaxSide; height *= 2) {
    for (int64_t width = kMinSide; width <= kMaxSide / 2 && height * width <= max_area; width *= 2) {
      for (int64_t bytes = kMinTermBytes; bytes <= kMaxTermBytes && (height + width) * bytes <= kMaxStepBytes;
           bytes *= 2)
        shapes.push_back({height, width, bytes / byte_size(operands)});
    }
  }
  return shapes;
}

bool is_worth_tiles(Program& program, const Stage& contraction, const Machine& machine) {
  constexpr int64_t kMinReuse = 8;
  // A thin product wastes most of its tiles, but a large one gains by reading its factors once.
  constexpr int64_t kMinThinPoints = 1 << 15;
  const Roles roles = roles_of(program, contraction);
  const auto [least, most] =
      std::minmax({positions_in(contraction, roles.own[0]), positions_in(contraction, roles.own[1])});
  return factor_of(contraction, 0)->dtype == factor_of(contraction, 1)->dtype && least > 1 &&
         (least >= kMinReuse ||
          (most >= kMinReuse && contraction.points() >= kMinThinPoints * machine.multiprocessors));
}

void Tiling::apply_to(Stage& contraction) const {
  contraction.as<Contraction>()->tile = product;
  contraction.block_shape = block_shape;
}

std::vector<Tiling> rank_tilings(Program& program, const Stage& contraction, const Machine& machine,
                                 double split_price) {
  return Chooser(program, contraction, machine, split_price).rank();
}

Vector copied_vector(Program& program, const Stage& stage, const Ints& shape, const Expr* load,
                     int64_t axis) {
  Vector vector{axis, kVectorBytes / byte_size(load->dtype)};
  for (const Axis& each : stage.axes) vector.units.push_back(each.extent > 1 ? 1 : 0);
  for (; vector.lanes > 1; vector.lanes /= 2) {
    vector.units[axis] = vector.lanes;
    if (shape[axis] % vector.lanes == 0 && vector.can_load(program, load)) break;
  }
  return vector;
}

int64_t used_size(const Stage& contraction, const BlockProduct::Side& side) {
  int64_t last = 0;
  for (const int64_t axis : side.axes)
    last = last * contraction.block_shape[axis] +
           std::min(contraction.block_shape[axis], contraction.axes[axis].extent) - 1;
  return last + 1;
}

int64_t result_pitch(const Stage& contraction) {
  const BlockProduct::Side& columns = contraction.block_product()->columns;
  const int64_t used = round_up(used_size(contraction, columns), 4);
  return used <= 8 ? used : result_pitch(columns.size);
}

int64_t steps_of(const Stage& contraction) {
  int64_t steps = 1;
  for (const int64_t axis : contraction.block_product()->terms.axes)
    steps *= ceil_div(contraction.axes[axis].extent, contraction.block_shape[axis]);
  return steps;
}

int64_t operand_bytes(const Stage& contraction) {
  const BlockProduct& product = *contraction.block_product();
  return std::min(product.slots, steps_of(contraction)) *
         step_bytes(product, contraction.block_shape, factor_of(contraction, 0)->dtype);
}

}  // namespace gradplan::codegen::cuda

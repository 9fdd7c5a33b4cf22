#include "codegen/cpu/register_tile.h"

#include <algorithm>
#include <limits>

#include "codegen/cpu/blocking.h"
#include "codegen/kernel/loops.h"
#include "ir/ops.h"

namespace gradplan::codegen::cpu {
namespace {

// Times are in FMA issue slots. Eight independent FMAs hide their latency.
constexpr double kLatency = 8;
constexpr double kLoopOverhead = 1;
constexpr double kTransposeTimePerElement = 0.6;
constexpr double kPackTimePerElement = 1;
constexpr double kTilesPerImage = 10;
constexpr double kOutermostRowsPenalty = 1.05;
constexpr int64_t kCacheWays = 8;
constexpr int64_t kMaxVectors = 4;
// One holds the broadcast element. Without a second, LLVM's scheduler spills sums.
constexpr int64_t kSpareRegisters = 2;
// More rows than this need more address registers than there are.
constexpr int64_t kMaxRows = 14;

// Of a load's slot: a vector streams through the cache, where an element seldom leaves it.
constexpr double kVectorTraffic = 0.6;
constexpr double kElementTraffic = 0.25;
constexpr double kLineTime = 1.5;

/// The time of one reduction step on a block of registers, with a share of the traffic of its loads. Each row
/// brings `lines` new cache lines.
double step_time(int64_t rows, int64_t vectors, bool broadcasts, double lines) {
  const auto products = static_cast<double>(rows * vectors);
  const auto loads = static_cast<double>(vectors + (broadcasts ? rows : 2 * rows * vectors));
  const double traffic = kVectorTraffic * static_cast<double>(vectors) +
                         kElementTraffic * (loads - static_cast<double>(vectors)) +
                         kLineTime * lines * static_cast<double>(rows);
  return std::max({products, loads, kLatency}) + traffic + kLoopOverhead;
}

/// Sums `time(size)` over the blocks that cover `extent`.
double over_blocks(int64_t extent, int64_t block, const std::function<double(int64_t)>& time) {
  const int64_t whole = extent / block;
  return static_cast<double>(whole) * time(block) + (extent % block != 0 ? time(extent % block) : 0);
}

int64_t even_block(int64_t extent, int64_t limit) { return ceil_div(extent, ceil_div(extent, limit)); }

class Chooser {
 public:
  Chooser(Program& program, const Stage& stage, const Machine& machine)
      : program_(program),
        stage_(stage),
        machine_(machine),
        lanes_(machine.vector_bytes / byte_size(stage.stores[0].value->dtype)) {}

  void consider(int64_t axis, const Expr* broadcast, const Expr* vector) {
    const Index address = program_.address(broadcast);
    const bool broadcasts = !depends_on_axis(broadcast, axis);
    if (stage_.axes[axis].reduced || !depends_on_axis(vector, axis)) return;
    if (!broadcasts && stride_along(address, axis) != 1) return;
    ir::Ints row_axes{kNone};
    for (int64_t other = 0; other < std::ssize(stage_.axes); ++other) {
      if (!stage_.axes[other].reduced && !depends_on_axis(vector, other)) row_axes.push_back(other);
    }
    // Among equals, rows that are close in memory win.
    std::ranges::stable_sort(row_axes, {},
                             [&](int64_t row) { return std::abs(stride_along(address, row).value_or(0)); });

    // A vector operand that is contiguous needs such a copy too, so only a transposed one makes it count.
    const bool transposes = stride_along(program_.address(vector), axis) != 1;
    const double rearranging = rearranging_time(axis, vector) + (transposes ? packing_time(broadcast) : 0);
    for (int64_t vectors = std::min(kMaxVectors, ceil_div(extent(axis), lanes_)); vectors > 0; --vectors) {
      const int64_t rows =
          std::min(kMaxRows, (machine_.vector_registers - vectors - kSpareRegisters) / vectors);
      for (const int64_t inner : row_axes) {
        for (const int64_t outer : row_axes) {
          if (outer != kNone && (outer == inner || inner == kNone || 2 * extent(inner) > rows)) continue;
          RegisterTile tile{axis, vectors, lanes_, {inner, even_block(extent(inner), rows)}};
          tile.outer = {outer, even_block(extent(outer), rows / tile.inner.count)};
          // Rows from the outermost of several axes lie far apart, and that axis is the best one to cut into
          // tiles.
          const bool outermost =
              row_axes.size() > 2 && (inner == row_axes.back() || outer == row_axes.back());
          const double time = rearranging + compute_time(tile, broadcasts, lines_per_row(address, tile)) *
                                                (outermost ? kOutermostRowsPenalty : 1);
          if (time < best_time_) {
            best_time_ = time;
            best = tile;
            best_operands = {broadcast, vector};
          }
        }
      }
    }
  }

  std::optional<RegisterTile> best;
  std::vector<const Expr*> best_operands;

 private:
  int64_t extent(int64_t axis) const { return axis == kNone ? 1 : stage_.axes[axis].extent; }

  /// An element costs a whole cache line if neither the next term nor the next row shares that line, or if
  /// more rows fall into one of the cache's sets than it has ways.
  double lines_per_row(const Index& address, const RegisterTile& tile) const {
    const int64_t pitch = stride_along(address, tile.inner.axis).value_or(0) * machine_.vector_bytes / lanes_;
    if (tile.inner.count > kCacheWays && pitch % (machine_.l1_bytes / kCacheWays) == 0) return 1;
    for (int64_t axis = 0; axis < std::ssize(stage_.axes); ++axis) {
      const bool is_near = stage_.axes[axis].reduced || axis == tile.inner.axis || axis == tile.vector_axis;
      if (is_near && extent(axis) > 1 && std::abs(stride_along(address, axis).value_or(0)) == 1) return 0;
    }
    return 1;
  }

  double compute_time(const RegisterTile& tile, bool broadcasts, double lines) const {
    const double plane = over_blocks(extent(tile.vector_axis), tile.vectors * lanes_, [&](int64_t columns) {
      return over_blocks(extent(tile.outer.axis), tile.outer.count, [&](int64_t outer) {
        return over_blocks(extent(tile.inner.axis), tile.inner.count, [&](int64_t inner) {
          return step_time(outer * inner, ceil_div(columns, lanes_), broadcasts, lines);
        });
      });
    });
    const int64_t planes =
        stage_.points() / extent(tile.vector_axis) / extent(tile.inner.axis) / extent(tile.outer.axis);
    return plane * static_cast<double>(planes);
  }

  /// The time to make the vector operand and the result contiguous along `axis`.
  double rearranging_time(int64_t axis, const Expr* vector) const {
    const Store& store = stage_.stores[0];
    double elements = 0;
    if (stride_along(program_.address(vector), axis) != 1) {
      // An image with padding is copied by every tile that reads it.
      elements += touched_by(vector) * (vector->guard() != nullptr ? kTilesPerImage : 1);
    }
    if (stride_along(program_.address(store.buffer, store.indices), axis) != 1) {
      elements += static_cast<double>(program_.buffers[store.buffer].type.elements());
    }
    return elements * kTransposeTimePerElement;
  }

  /// A broadcast operand whose terms lie far apart is copied by each tile, in every trip of a loop.
  double packing_time(const Expr* broadcast) const {
    const ir::Ints terms = reduction_order(program_, stage_);
    const Index address = program_.address(broadcast);
    const auto is_near = [&](int64_t axis) {
      return std::abs(stride_along(address, axis).value_or(0)) * byte_size(broadcast->dtype) <=
             kMaxPitchBytes;
    };
    if (terms.empty() || std::ranges::any_of(terms, is_near)) return 0;
    const auto elements = static_cast<double>(program_.buffers[broadcast->number].type.elements());
    return kPackTimePerElement * std::min(elements, touched_by(broadcast));
  }

  double touched_by(const Expr* load) const {
    double points = 1;
    for (int64_t axis = 0; axis < std::ssize(stage_.axes); ++axis) {
      if (depends_on_axis(load, axis)) points *= static_cast<double>(extent(axis));
    }
    return points;
  }

  Program& program_;
  const Stage& stage_;
  const Machine& machine_;
  int64_t lanes_;
  double best_time_ = std::numeric_limits<double>::infinity();
};

}  // namespace

void choose_register_tile(Program& program, Stage& stage, const Machine& machine) {
  Chooser chooser(program, stage, machine);
  const Expr*& product = stage.stores[0].value;
  std::vector<const Expr*> loads = product->operands;
  for (const Expr*& load : loads) load = load->op == &ir::kConvert ? load->operands[0] : load;
  for (int64_t axis = std::ssize(stage.axes) - 1; axis >= 0; --axis) {
    chooser.consider(axis, loads[0], loads[1]);
    chooser.consider(axis, loads[1], loads[0]);
  }
  if (!chooser.best) {
    stage.kind = LoopNest{};
    return;
  }
  stage.as<Contraction>()->tile = *chooser.best;
  product = program.pool.apply(ir::kMul, product->dtype, chooser.best_operands);
}

}  // namespace gradplan::codegen::cpu

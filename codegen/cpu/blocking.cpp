#include "codegen/cpu/blocking.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "codegen/kernel/loops.h"
#include "codegen/kernel/tiling.h"
#include "ir/axes.h"

namespace gradplan::codegen::cpu {
namespace {

// A step sums at most this many products into each result, which keeps a panel near L1 and still makes the
// cost of reloading the results small.
constexpr int64_t kMaxStepTerms = 384;
constexpr int64_t kMinSplitTerms = 64;
constexpr int64_t kMaxTaps = 7;
constexpr double kMaxBoxSparsity = 16;
// Moving one element between cache levels takes as long as about this many scalar products.
constexpr double kProductsPerMove = 4;
// A partial result is written, read back and added.
constexpr double kMovesPerPartial = 4;
// A tile with only some of a weight's taps updates that weight element by element.
constexpr double kMovesPerScattered = 32;
// A kernel gets this many tiles at any cost. Each further doubling may slow it by this factor.
constexpr int64_t kEssentialTiles = 4;
constexpr double kMaxSlowdown = 1.04;
constexpr double kMinBusyShare = 0.85;
constexpr int64_t kMaxTilesPerThread = 16;
// Threads differ in speed, so one ends this much of a tile before another.
constexpr double kIdleTiles = 0.15;

// To hand a thread its share of a launch moves a few cache lines. A kernel of `small_work` lasts as long as
// this many of those.
constexpr double kSharesPerSmallWork = 64;

/// The step, at most `limit`, that covers `extent` most evenly. Long steps keep rows on cache lines.
int64_t even_step(int64_t extent, int64_t limit) {
  constexpr int64_t kLineElements = 16;
  const int64_t step = ceil_div(extent, ceil_div(extent, limit));
  return step > 4 * kLineElements ? std::min({round_up(step, kLineElements), limit, extent}) : step;
}

class Blocker {
 public:
  Blocker(Program& program, const Kernel& kernel, const Machine& machine)
      : stage_(kernel.stages[0]), machine_(machine), order_(reduction_order(program, stage_)) {
    const ir::Ints grid_granules = tile_granules(program, kernel, machine.traits);
    for (const Axis& axis : stage_.axes) {
      granules_.push_back(axis.grid_axis != kNone ? grid_granules[axis.grid_axis] : axis.extent);
      whole_.tile.push_back(axis.extent);
    }
    whole_.step = whole_.tile;
    const std::vector<const Expr*>& operands = stage_.stores[0].value->operands;
    addresses_ = {program.address(operands[0]), program.address(operands[1])};
    const bool packs = std::ranges::any_of(operands, [&](const Expr* load) {
      return load->guard() != nullptr || is_narrow(load->dtype) ||
             pitch_bytes(program, stage_, load) > kMaxPitchBytes;
    });
    for (int64_t axis = 0; axis < std::ssize(stage_.axes); ++axis) {
      const Axis& own = stage_.axes[axis];
      if (own.reduced) continue;
      if (is_tap(axis)) result_taps_.push_back(axis);
      if (!depends_on_axis(operands[0], axis) || !depends_on_axis(operands[1], axis)) continue;
      const bool is_plane = packs && own.grid_axis == kNone && axis != stage_.register_tile()->vector_axis;
      if (is_plane) whole_.planes.push_back(axis);
      if (is_plane || !packs) batch_axes_.push_back(axis);
    }
    // A panel that is read in place takes whole cache lines, and only some of the cache's sets.
    if (const int64_t pitch = pitch_bytes(program, stage_, operands[1]);
        !packs && stride_along(program.address(operands[1]), stage_.register_tile()->vector_axis) == 1 &&
        pitch > stage_.register_tile()->panel() * byte_size(operands[1]->dtype) &&
        pitch_bytes(program, stage_, operands[0]) > kCacheLineBytes)
      max_step_terms_ =
          std::max(kMinSplitTerms,
                   machine.l1_bytes / 2 / std::max(std::gcd(pitch, kMaxPitchBytes), 2 * kCacheLineBytes));
    // Cutting across a convolution's taps would copy the same part of the image once for each.
    std::erase_if(order_, [&](int64_t axis) { return is_tap(axis); });
    useful_tiles_ = useful_tiles(kernel, machine);
    wanted_tiles_ =
        std::clamp<int64_t>(work(kernel) / machine.traits.small_work, 1, machine.traits.min_tiles);
  }

  /// Cuts the parallel axes anew, for the threads that there are. The sums stay as they were.
  Blocking fit_to_threads(const Blocking& general) const {
    Blocking blocking = general;
    for (size_t axis = 0; axis < stage_.axes.size(); ++axis) {
      if (!stage_.axes[axis].reduced) blocking.tile[axis] = blocking.step[axis] = stage_.axes[axis].extent;
    }
    const int64_t room = std::max(machine_.l2_bytes, footprint(general));
    Blocking best = general;
    while (true) {
      const bool too_large = footprint(blocking) > room;
      if (!too_large && time_on_threads(blocking) < time_on_threads(best)) best = blocking;
      if (!too_large && tiles(blocking) >= std::min(kMaxTilesPerThread * machine_.threads, useful_tiles_))
        return best;
      std::optional<Blocking> next = cheapest_cut(blocking, too_large, [&](int64_t axis) {
        return stage_.axes[axis].reduced ? std::nullopt : halve(blocking, axis);
      });
      if (!next) return best;
      blocking = std::move(*next);
    }
  }

  Blocking choose() const {
    Blocking blocking = whole_;
    for (const int64_t axis : order_) {
      const int64_t extent = stage_.axes[axis].extent;
      const int64_t allowed = std::max<int64_t>(1, max_step_terms_ / (terms(blocking.step) / extent));
      blocking.step[axis] = even_step(extent, allowed);
    }
    while (true) {
      const bool too_large = footprint(blocking) > machine_.l2_bytes;
      if (!too_large && keeps_cores_busy(blocking)) return blocking;
      std::optional<Blocking> best =
          cheapest_cut(blocking, too_large && tiles(blocking) >= wanted_tiles_, [&](int64_t axis) {
            return stage_.axes[axis].reduced && too_large ? halve_step(blocking, axis)
                                                          : halve(blocking, axis);
          });
      if (!best ||
          (!too_large && tiles(blocking) >= kEssentialTiles && time(*best) > time(blocking) * kMaxSlowdown)) {
        return blocking;
      }
      blocking = std::move(*best);
    }
  }

 private:
  /// Where a cut is for room alone, one that leaves the footprint as it is would only lose reuse.
  std::optional<Blocking> cheapest_cut(
      const Blocking& blocking, bool is_for_room,
      const std::function<std::optional<Blocking>(int64_t)>& cut_along) const {
    std::optional<Blocking> best;
    for (int64_t axis = 0; axis < std::ssize(stage_.axes); ++axis) {
      std::optional<Blocking> cut = cut_along(axis);
      if (!cut || (is_for_room && footprint(*cut) > footprint(blocking) / 10 * 9)) continue;
      if (!best || time(*cut) < time(*best)) best = std::move(cut);
    }
    return best;
  }

  /// With a core for each wanted tile. A few tiles more would leave most of them idle in a second turn.
  bool keeps_cores_busy(const Blocking& blocking) const {
    const int64_t count = tiles(blocking);
    return static_cast<double>(count) >= kMinBusyShare * static_cast<double>(round_up(count, wanted_tiles_));
  }

  /// Whether the axis is short, and slides along a dimension of an operand together with an axis of the other
  /// kind.
  bool is_tap(int64_t axis) const {
    if (stage_.axes[axis].extent > kMaxTaps) return false;
    for (const Expr* operand : stage_.stores[0].value->operands) {
      for (const Index& index : operand->indices) {
        const auto is_other = [&](const Index::Term& term) {
          return term.atom->kind == Expr::Kind::axis &&
                 stage_.axes[term.atom->number].reduced != stage_.axes[axis].reduced;
        };
        if (depends_on_axis(index, axis) && std::ranges::any_of(index.terms, is_other)) return true;
      }
    }
    return false;
  }

  std::optional<Blocking> halve(Blocking blocking, int64_t axis) const {
    const int64_t extent = stage_.axes[axis].extent;
    const int64_t half = ceil_div(extent, 2 * ceil_div(extent, blocking.tile[axis]));
    const int64_t before = blocking.tile[axis];
    if (!stage_.axes[axis].reduced) {
      blocking.tile[axis] = blocking.step[axis] = round_up(half, granules_[axis]);
    } else if (!order_.empty() && axis == order_[0]) {
      blocking.step[axis] = even_step(half, blocking.step[axis]);
      blocking.tile[axis] = round_up(half, blocking.step[axis]);
      if (terms(blocking.tile) < kMinSplitTerms) return std::nullopt;
    }
    if (blocking.tile[axis] >= before) return std::nullopt;
    return blocking;
  }

  std::optional<Blocking> halve_step(Blocking blocking, int64_t axis) const {
    if (!ir::contains(order_, axis) || blocking.step[axis] == 1 ||
        blocking.tile[axis] < stage_.axes[axis].extent)
      return std::nullopt;
    blocking.step[axis] = even_step(stage_.axes[axis].extent, ceil_div(blocking.step[axis], 2));
    return terms(blocking.step) >= kMinSplitTerms ? std::optional(blocking) : std::nullopt;
  }

  static int64_t product_over(const ir::Ints& extents, const std::function<bool(int64_t)>& counts) {
    int64_t product = 1;
    for (int64_t axis = 0; axis < std::ssize(extents); ++axis) product *= counts(axis) ? extents[axis] : 1;
    return product;
  }

  int64_t terms(const ir::Ints& extents) const {
    return product_over(extents, [&](int64_t axis) { return stage_.axes[axis].reduced; });
  }

  int64_t results(const ir::Ints& extents) const {
    return product_over(extents, [&](int64_t axis) { return !stage_.axes[axis].reduced; });
  }

  static int64_t elements_of(const Expr* load, const ir::Ints& extents) {
    const int64_t touched = product_over(extents, [&](int64_t axis) { return depends_on_axis(load, axis); });
    return has_compact_box(load, extents) ? std::min(touched, element_count(box_of(load, extents))) : touched;
  }

  int64_t operand_elements(const ir::Ints& extents) const {
    const std::vector<const Expr*>& operands = stage_.stores[0].value->operands;
    return elements_of(operands[0], extents) + elements_of(operands[1], extents);
  }

  /// With the rest of each cache line, where the block has cut an operand's contiguous runs short.
  double fetched_elements(const ir::Ints& extents) const {
    double elements = 0;
    for (size_t side = 0; side < addresses_.size(); ++side) {
      const Expr* load = stage_.stores[0].value->operands[side];
      const int64_t run = contiguous_run(addresses_.at(side), extents);
      const int64_t fetched = std::min(round_up(run, kCacheLineBytes / byte_size(load->dtype)),
                                       contiguous_run(addresses_.at(side), whole_.tile));
      elements += static_cast<double>(elements_of(load, extents)) * static_cast<double>(fetched) /
                  static_cast<double>(run);
    }
    return elements;
  }

  int64_t footprint(const Blocking& blocking) const {
    // A tile does the products of a batch one after another, unless it packs them all first.
    ir::Ints at_once = blocking.step;
    for (const int64_t axis : batch_axes_) at_once[axis] = 1;
    return (operand_elements(at_once) + results(blocking.step)) * byte_size(stage_.stores[0].value->dtype);
  }

  ir::Ints counts(const ir::Ints& sizes) const {
    ir::Ints blocks;
    for (size_t axis = 0; axis < sizes.size(); ++axis)
      blocks.push_back(ceil_div(stage_.axes[axis].extent, sizes[axis]));
    return blocks;
  }

  int64_t tiles(const Blocking& blocking) const { return element_count(counts(blocking.tile)); }

  double time(const Blocking& blocking) const {
    const int64_t parts = terms(counts(blocking.tile));
    const double partials =
        parts > 1 ? static_cast<double>(parts) * static_cast<double>(results(whole_.tile)) : 0;
    const double loaded =
        static_cast<double>(element_count(counts(blocking.step))) * fetched_elements(blocking.step);
    const double reloaded =
        static_cast<double>(terms(counts(blocking.step))) * static_cast<double>(results(whole_.tile));
    const bool scatters = std::ranges::any_of(
        result_taps_, [&](int64_t axis) { return blocking.tile[axis] < whole_.tile[axis]; });
    const double scattered = scatters ? static_cast<double>(results(whole_.tile)) : 0;
    return static_cast<double>(stage_.points()) +
           kProductsPerMove *
               (loaded + reloaded + kMovesPerPartial * partials + kMovesPerScattered * scattered);
  }

  /// The threads take turns, most of them at full tiles.
  double time_on_threads(const Blocking& blocking) const {
    const auto count = static_cast<double>(tiles(blocking));
    const auto threads = static_cast<double>(machine_.threads);
    const double full_tiles =
        static_cast<double>(stage_.points()) / static_cast<double>(element_count(blocking.tile));
    const double turns =
        std::max(std::ceil(count / threads) / count, std::floor(count / threads) / full_tiles);
    return time(blocking) * (turns + kIdleTiles * (1 - 1 / threads) / full_tiles);
  }

  const Stage& stage_;
  const Machine& machine_;
  ir::Ints order_;
  std::array<Index, 2> addresses_;
  ir::Ints granules_;
  ir::Ints batch_axes_;
  ir::Ints result_taps_;  ///< Of a weight's gradient.
  int64_t max_step_terms_ = kMaxStepTerms;
  Blocking whole_;
  int64_t useful_tiles_ = 1;
  int64_t wanted_tiles_ = 1;
};

}  // namespace

Blocking choose_blocking(Program& program, const Kernel& kernel, const Machine& machine) {
  const Blocker blocker(program, kernel, machine);
  return has_sums_in_vectors(kernel) ? blocker.choose() : blocker.fit_to_threads(blocker.choose());
}

int64_t useful_tiles(const Kernel& kernel, const Machine& machine) {
  const int64_t total = work(kernel);
  const int64_t small = machine.traits.small_work;
  if (total < small / 2) return 1;
  // With t threads, the time is least where t times the cost of handing out a share equals a share's work.
  const auto balanced = static_cast<int64_t>(
      std::sqrt(static_cast<double>(total) * kSharesPerSmallWork / static_cast<double>(small)));
  return std::max({total / small, balanced, int64_t{1}});
}

bool has_sums_in_vectors(const Kernel& kernel) {
  return std::ranges::any_of(kernel.stages, [](const Stage& stage) {
    return stage.is<LoopNest>() && std::ranges::any_of(stage.stores, [](const Store& store) {
             return store.combine != nullptr && is_float(store.value->dtype);
           });
  });
}

ir::Ints reduction_order(Program& program, const Stage& stage) {
  const Index address = program.address(stage.stores[0].value->operands[0]);
  ir::Ints axes = ir::axis_range(0, std::ssize(stage.axes));
  std::erase_if(axes, [&](int64_t axis) { return !stage.axes[axis].reduced; });
  std::ranges::stable_sort(axes, std::greater<>(),
                           [&](int64_t axis) { return std::abs(stride_along(address, axis).value_or(0)); });
  return axes;
}

bool has_compact_box(const Expr* load, const ir::Ints& extents) {
  if (!std::ranges::all_of(load->indices, &Index::is_affine)) return false;
  double sparsity = 1;
  for (const int64_t span : box_of(load, extents)) sparsity *= static_cast<double>(span);
  for (int64_t axis = 0; axis < std::ssize(extents); ++axis) {
    if (depends_on_axis(load, axis)) sparsity /= static_cast<double>(extents[axis]);
  }
  return sparsity <= kMaxBoxSparsity;
}

int64_t pitch_bytes(Program& program, const Stage& stage, const Expr* load) {
  return std::abs(stride_along(program.address(load), reduction_order(program, stage).back()).value_or(0)) *
         byte_size(load->dtype);
}

Shape box_of(const Expr* load, const ir::Ints& extents) {
  Shape box;
  for (const Index& index : load->indices) {
    int64_t span = 1;
    for (const auto& [axis, coefficient] : index.terms)
      span += std::abs(coefficient) * (extents[axis->number] - 1);
    box.push_back(span);
  }
  return box;
}

}  // namespace gradplan::codegen::cpu

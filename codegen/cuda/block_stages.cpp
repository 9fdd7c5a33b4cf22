#include "codegen/cuda/block_stages.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>
#include <utility>

#include "codegen/cuda/attention.h"
#include "codegen/cuda/block_product.h"
#include "codegen/cuda/library_convolution.h"
#include "codegen/cuda/library_product.h"
#include "codegen/cuda/split_terms.h"
#include "codegen/kernel/attention_stage.h"
#include "codegen/kernel/reorder.h"
#include "codegen/kernel/tiling.h"
#include "ir/axes.h"

namespace gradplan::codegen::cuda {
namespace {

// A part of a plain reduction has at least this many terms, and a block at least this many points.
constexpr int64_t kMinPartTerms = 64;
constexpr int64_t kMinBlockPoints = 1 << 14;
constexpr int64_t kBlocksPerMultiprocessor = 4;
constexpr size_t kMaxEpilogueDistance = 16;
// A tiling is worth trying on the GPU if its estimate is within this factor of the best.
constexpr double kDoubt = 1.5;
// The parts of a long sum are written and read whichever way runs, but serve only ours, which will seldom
// win.
constexpr double kSplitPriceBesideLibrary = 16;

/// Norms go straight to global memory, from one lane of each row.
bool is_through_scratch(const Stage& stage, const Store& store) {
  return !stage.is<Attention>() || store.part != ir::AttentionPart::norm;
}

ir::Ints axes_in(const Indices& indices) {
  ExprList atoms;
  for (const Index& index : indices) atoms.add(index);
  ir::Ints axes;
  for (const Expr* atom : atoms.exprs()) {
    if (atom->kind == Expr::Kind::axis) axes.push_back(atom->number);
  }
  std::ranges::sort(axes);
  return axes;
}

class Preparer {
 public:
  Preparer(Program& program, std::vector<Stage>& stages, const Machine& machine)
      : program_(program), pending_(stages), machine_(machine), readers_(program.buffers.size()) {
    for (const Stage& stage : stages) {
      for (const Access& access : accesses(stage)) readers_[access.buffer] += access.writes ? 0 : 1;
    }
  }

  WaysByResult run() {
    for (size_t i = 0; i < pending_.size(); ++i) {
      if (pending_[i].is<Attention>()) {
        choose_attention_shape(pending_[i], machine_);
        add_with_copies(std::move(pending_[i]));
      } else if (pending_[i].is<Contraction>()) {
        add_contraction(i);
      } else {
        done_.push_back(std::move(pending_[i]));
      }
    }
    pending_ = std::move(done_);
    return std::move(ways_);
  }

 private:
  void add_contraction(size_t index) {
    Stage stage = std::move(pending_[index]);
    if (!is_worth_tiles(program_, stage, machine_)) {
      const int64_t parts = plain_parts(stage);
      std::optional<Stage> sum =
          parts > 1 ? std::optional(split_terms(program_, stage, parts)) : std::nullopt;
      stage.kind = LoopNest{};
      done_.push_back(std::move(stage));
      if (sum) done_.push_back(std::move(*sum));
      return;
    }
    OtherWays ways{offer_product(program_, stage, machine_)};
    const bool is_whole = ways.library && ways.library->call.is_whole;
    const std::optional<Store> epilogue =
        is_whole ? take_epilogue(index, stage, ways.library->call) : std::nullopt;
    Tiling best = rank_tilings(program_, stage, machine_, is_whole ? kNeverSplit : 1).front();
    const bool is_tuned = !is_whole && best.time >= machine_.min_tuned_time;
    if (is_tuned && !ways.library) ways.library = offer_convolution(program_, stage, machine_);
    if (ways.library && !best.product.slides.empty()) {
      ways.library->gain = gain_over(best, program_, stage, machine_);
    } else if (ways.library && best.parts > 1 && is_likely_to_win(*ways.library)) {
      best = rank_tilings(program_, stage, machine_, kSplitPriceBesideLibrary).front();
    }
    best.apply_to(stage);
    std::optional<Stage> sum =
        best.parts > 1 ? std::optional(split_terms(program_, stage, best.parts)) : std::nullopt;
    if (is_tuned) ways.tilings = other_tilings(stage);
    add_with_copies(std::move(stage), epilogue);
    if (is_whole || is_tuned) ways_[done_[done_.size() - 2].stores[0].buffer] = std::move(ways);
    if (sum) done_.push_back(std::move(*sum));
  }

  /// Even with a launch to finish its result.
  bool is_likely_to_win(const LibraryOffer& offer) const {
    return offer.call.is_preferred &&
           offer.gain > machine_.launch_time * static_cast<double>(machine_.multiprocessors);
  }

  std::vector<Tiling> other_tilings(const Stage& stage) {
    std::vector<Tiling> tilings = rank_tilings(program_, stage, machine_, kNeverSplit);
    const double limit = machine_.tries_every_way ? INFINITY : kDoubt * tilings.front().time;
    std::set<ir::Ints> seen{stage.block_shape};
    std::erase_if(tilings, [&](const Tiling& each) {
      return each.time > limit || !seen.insert(each.block_shape).second;
    });
    return tilings;
  }

  int64_t plain_parts(const Stage& stage) const {
    int64_t terms = 1;
    for (const Axis& axis : stage.axes) terms *= axis.reduced ? axis.extent : 1;
    const int64_t blocks =
        std::min(machine_.multiprocessors * kBlocksPerMultiprocessor, stage.points() / kMinBlockPoints);
    const int64_t parts =
        std::min(blocks / ceil_div(stage.points() / terms, kWarpThreads), terms / kMinPartTerms);
    // A few parts would not pay for the launch that sums them.
    return parts >= 2 * kBlocksPerMultiprocessor ? parts : 1;
  }

  /// Removes the map that the library call can do as well.
  std::optional<Store> take_epilogue(size_t index, const Stage& contraction, LibraryCall& call) {
    const BufferId result = contraction.stores[0].buffer;
    const Buffer& buffer = program_.buffers[result];
    if (readers_[result] != 1 || buffer.space != plan::Space::arena || buffer.is_carried) return std::nullopt;
    for (size_t i = index + 1; i < std::min(pending_.size(), index + kMaxEpilogueDistance); ++i) {
      if (!ir::contains(accesses(pending_[i]) | std::views::transform(&Access::buffer), result)) continue;
      if (!can_pass(pending_[i], std::span(pending_).subspan(index + 1, i - index - 1))) break;
      std::optional<Store> epilogue = absorb_epilogue(program_, contraction, pending_[i], call);
      if (epilogue) pending_.erase(pending_.begin() + static_cast<int64_t>(i));
      return epilogue;
    }
    return std::nullopt;
  }

  /// `epilogue`, if set, takes the place of the plain copy.
  void add_with_copies(Stage stage, const std::optional<Store>& epilogue = {}) {
    std::vector<Stage> copies;
    for (Store& store : stage.stores) {
      if (!is_through_scratch(stage, store)) continue;
      Stage& copy = copies.emplace_back(Stage{.label = "copy", .origin = stage.origin, .is_glued = true});
      Substitution onto_copy(program_.pool);
      onto_copy.axes.resize(stage.axes.size());
      TensorType type{store.value->dtype};
      Indices at;
      for (const int64_t axis : axes_in(store.indices)) {
        type.shape.push_back(stage.axes[axis].extent);
        at.push_back(program_.pool.axis(axis, type.shape.back()));
        onto_copy.axes[axis] = program_.pool.axis(std::ssize(copy.axes), type.shape.back());
        copy.axes.push_back({type.shape.back()});
      }
      const BufferId tile =
          program_.add_temporary(program_.buffers[store.buffer].name + ".tile", type, stage.origin);
      const Expr* made = program_.load(tile, onto_copy(at));
      onto_copy.on_load = [&](const Expr* load) { return load->number == store.buffer ? made : load; };
      copy.stores = {epilogue
                         ? Store{epilogue->buffer, onto_copy(epilogue->indices), onto_copy(epilogue->value)}
                         : Store{store.buffer, onto_copy(store.indices), made}};
      store.buffer = tile;
      store.indices = at;
    }
    done_.push_back(std::move(stage));
    std::ranges::move(copies, std::back_inserter(done_));
  }

  Program& program_;
  std::vector<Stage>& pending_;
  const Machine& machine_;
  ir::Ints readers_;
  std::vector<Stage> done_;
  WaysByResult ways_;
};

/// For each of the stage's axes, its step in the tile of `store`.
ir::Ints tile_strides(const Stage& stage, const Store& store) {
  BlockProduct::Side rows;
  BlockProduct::Side columns;
  if (stage.block_product() != nullptr) {
    std::tie(rows, columns) = std::pair(stage.block_product()->rows, stage.block_product()->columns);
  } else {
    rows = {{own_axis(stage)}};
    columns = {{column_axis(stage, store)}, stage.block_shape[column_axis(stage, store)]};
  }
  const int64_t pitch = stage.block_product() != nullptr ? result_pitch(stage) : result_pitch(columns.size);
  ir::Ints strides(stage.axes.size());
  for (auto [side, stride] : {std::pair(&columns, int64_t{1}), {&rows, pitch}}) {
    for (const int64_t axis : std::views::reverse(side->axes))
      strides[axis] = std::exchange(stride, stride * stage.block_shape[axis]);
  }
  return strides;
}

}  // namespace

WaysByResult prepare_block_stages(Program& program, std::vector<Stage>& stages, const Machine& machine) {
  pair_attention(stages);
  return Preparer(program, stages, machine).run();
}

void keep_results_in_scratch(Program& program, Kernel& kernel) {
  std::vector<bool> is_tile(program.buffers.size());
  for (const Store& store : kernel.stages[0].stores)
    is_tile[store.buffer] = is_through_scratch(kernel.stages[0], store);
  move_to_scratch(program, kernel, is_tile, INT64_MAX);
  for (const Store& store : kernel.stages[0].stores) {
    if (!is_tile[store.buffer]) continue;
    program.buffers[store.buffer].strides =
        ir::pick(tile_strides(kernel.stages[0], store), axes_in(store.indices));
  }
}

}  // namespace gradplan::codegen::cuda

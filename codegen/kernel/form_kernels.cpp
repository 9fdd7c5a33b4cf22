#include "codegen/kernel/form_kernels.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "codegen/kernel/loops.h"
#include "codegen/kernel/merge_stages.h"
#include "codegen/kernel/partial_results.h"
#include "codegen/kernel/scatter_sort.h"
#include "codegen/kernel/tiling.h"
#include "ir/axes.h"
#include "passes/dependencies.h"
#include "support/compile_monitor.h"

namespace gradplan::codegen {
namespace {

constexpr size_t kMaxStages = 12;
// A GPU's kernel takes only so many parameters.
constexpr size_t kMaxArguments = 256;
// How many of a buffer's latest readers are tried as siblings.
constexpr size_t kMaxSiblings = 3;
// A buffer is large if it has this share of the largest, and this many bytes.
constexpr int64_t kLargeShare = 16;
constexpr int64_t kMinLargeBytes = 256 << 10;
// An epilogue may have this many points for each result of a block's product, and must use whole sectors of
// memory.
constexpr int64_t kMaxEpiloguePoints = 4;
constexpr int64_t kMinRunElements = 8;
// A tile must have room for this many register tiles of rows, to share each element that it streams.
constexpr int64_t kMinStreamedReuse = 4;
// A reduction is worth a second launch if that gives it this many times the tiles, each with enough terms.
constexpr int64_t kMinParts = 3;
constexpr int64_t kMinPartTerms = 32;
// Or else if it saves reading this many of `small_work`, by joining the kernel that makes them.
constexpr int64_t kMinSavedWork = 256;
constexpr int64_t kMinSavedTerms = 256;
constexpr int64_t kMinTermsInBlock = 16;
// More rows of partial results than this are worth a third launch.
constexpr int64_t kMaxFinishedRows = 4096;

class KernelFormer {
 public:
  KernelFormer(Program& program, const std::vector<Stage>& stages, const passes::TargetTraits& traits)
      : program_(program),
        traits_(traits),
        accesses_left_(program.buffers.size()),
        all_readers_(program.buffers.size()) {
    for (const Stage& stage : stages) {
      for (const Access& access : accesses(stage)) all_readers_[access.buffer] += access.writes ? 0 : 1;
      for (const BufferId buffer : arena_buffers(stage)) {
        ++accesses_left_[buffer];
        large_bytes_ = std::max(large_bytes_, program.buffers[buffer].bytes() / kLargeShare);
      }
    }
  }

  void add(Stage stage, const std::function<bool(const Kernel&)>& is_closed) {
    if (stage.is<LoopMark, PauseMark>()) {
      if (const auto* mark = stage.as<LoopMark>(); mark != nullptr && mark->is_in_kernel)
        loops_in_kernel_ += mark->opens ? 1 : -1;
      graph_.add_node(true);
      kernels_.push_back({.stages = {std::move(stage)}});
      return;
    }
    std::set<int64_t> before = needed_by(stage);
    // A fetch needs next to nothing, so it would go ahead of any kernel that moves back, and fill the memory.
    if (is_fetch(stage) && !kernels_.empty()) before.insert(std::ssize(kernels_) - 1);
    Kernel own = kernel_of(program_, stage);
    const int64_t parts = may_be_partial(stage) ? parts_wanted(own) : 0;
    if (parts >= kMinParts && add_in_parts(stage, parts)) return;
    // These decide how their kernel is cut into tiles.
    const bool leads = stage.is<Contraction, Attention, Scatter, plan::Collective, plan::Copy>();
    int64_t node = leads || stage.is_glued ? kNone : join(stage, own, before);
    if (stage.is_glued) {
      node = std::ssize(kernels_) - 1;
      kernels_[node] = append_stage(kernels_[node], stage);
    } else if (node == kNone) {
      const bool is_large =
          stage.points() >= kMinSavedWork * traits_.small_work && terms_of(own) >= kMinSavedTerms;
      if (parts > 0 && is_large && add_in_parts(stage, parts)) return;
      node = add_kernel(std::move(own));
      if (stage.is<plan::Collective, plan::Copy>() || (is_closed && is_closed(kernels_.back())))
        closed_.insert(node);
    }
    record(stage, node, before);
  }

  void finish() {
    for (const int64_t node : graph_.order()) program_.kernels.push_back(std::move(kernels_[node]));
  }

 private:
  struct Candidate {
    int64_t node;
    bool is_producer;
    int64_t bytes;  ///< The traffic that joining it would save.
  };

  static bool is_fetch(const Stage& stage) {
    if (const auto* collective = stage.as<plan::Collective>())
      return collective->kind == plan::Collective::Kind::all_gather;
    return stage.is<plan::Copy>() && !stage.as<plan::Copy>()->is_to_host;
  }

  /// The kernels that the stage must follow.
  std::set<int64_t> needed_by(const Stage& stage) {
    std::set<int64_t> before;
    for (const Access& access : accesses(stage)) {
      if (writers_.contains(access.buffer)) before.insert(writers_[access.buffer]);
      if (access.writes) before.insert(readers_[access.buffer].begin(), readers_[access.buffer].end());
    }
    return before;
  }

  int64_t add_kernel(Kernel kernel) {
    kernels_.push_back(std::move(kernel));
    return graph_.add_node();
  }

  void record(const Stage& stage, int64_t node, const std::set<int64_t>& before) {
    for (const int64_t earlier : before) graph_.add_edge(earlier, node);
    for (const BufferId buffer : arena_buffers(stage)) {
      --accesses_left_[buffer];
      if (program_.buffers[buffer].bytes() >= large_bytes_) large_nodes_.insert(node);
    }
    for (const Access& access : accesses(stage)) {
      if (access.writes) {
        writers_[access.buffer] = node;
      } else if (!ir::contains(readers_[access.buffer], node)) {
        readers_[access.buffer].push_back(node);
      }
    }
  }

  bool may_be_partial(const Stage& stage) const {
    return traits_.reduces_in_two_launches && loops_in_kernel_ == 0 && stage.is<LoopNest>() &&
           stage.stores.size() == 1 && stage.stores[0].combine != nullptr;
  }

  static int64_t terms_of(const Kernel& own) { return terms_in_tile(own.stages[0], {}); }

  /// How many tiles should share each result of a reduction that is a kernel of its own.
  int64_t parts_wanted(const Kernel& own) const {
    const int64_t tiles = std::min(traits_.min_tiles, own.stages[0].points() / traits_.small_work);
    const int64_t parts =
        std::max(ceil_div(tiles, possible_tiles(own)), ceil_div(terms_of(own), traits_.max_serial_terms));
    return std::clamp<int64_t>(terms_of(own) / kMinPartTerms, 1, parts);
  }

  /// Adds a reduction as a partial stage and its finish. With few `parts` to gain, it does so only if the
  /// first can join a kernel. `source` is the kernel whose partial results the reduction itself finishes.
  bool add_in_parts(const Stage& reduction, int64_t parts, int64_t source = kNone) {
    Stage partial = as_partial(program_, reduction);
    while (const auto split = split_of_producer(partial))
      split_axis(program_, partial, split->first, split->second);
    const BufferId buffer = partial.stores[0].buffer;
    accesses_left_.resize(program_.buffers.size(), 2);
    all_readers_.resize(program_.buffers.size(), 1);
    const std::set<int64_t> before = needed_by(partial);
    Kernel own = kernel_of(program_, partial);
    int64_t node = source != kNone ? add_finish(partial, source) : join(partial, own, before);
    if (node == kNone && parts < kMinParts) return false;
    if (node == kNone) node = add_kernel(std::move(own));
    record(partial, node, before);

    // Only a block's tiles are known yet. Others will be few enough.
    const Kernel& kernel = kernels_[node];
    const bool is_block = !kernel.stages[0].block_shape.empty();
    const int64_t rows =
        is_block ? partial_rows(writer_of(kernel, buffer), tile_granules(program_, kernel, traits_))
                 : std::max(parts, kMinParts);
    const Stage finish = finishing_stage(program_, reduction, buffer, rows);
    if (is_block && rows > kMaxFinishedRows) return add_in_parts(finish, rows / kMinPartTerms, node);
    record(finish, add_finish(finish, node), needed_by(finish));
    return true;
  }

  /// A reduced axis that the maker of the terms walks as two, as a strided gradient does, and the inner
  /// extent.
  std::optional<std::pair<int64_t, int64_t>> split_of_producer(const Stage& stage) const {
    for (const Expr* load : stage.closure().loads) {
      const auto node = writers_.find(load->number);
      if (node == writers_.end() || program_.buffers[load->number].type.elements() != stage.points())
        continue;
      const std::vector<Store>& stores = writer_of(kernels_[node->second], load->number).stores;
      const Indices& made = std::ranges::find(stores, load->number, &Store::buffer)->indices;
      for (size_t i = 0; i < made.size(); ++i) {
        const std::vector<Index::Term>& own = load->indices[i].terms;
        if (own.size() != 1 || own[0].atom->kind != Expr::Kind::axis || made[i].terms.size() != 2) continue;
        const Axis& axis = stage.axes[own[0].atom->number];
        const int64_t inner = made[i].terms[0].coefficient * made[i].terms[1].coefficient;
        if (axis.reduced && inner > 1 && inner < axis.extent && axis.extent % inner == 0)
          return std::pair(own[0].atom->number, inner);
      }
    }
    return std::nullopt;
  }

  static const Stage& writer_of(const Kernel& kernel, BufferId buffer) {
    return *std::ranges::find_if(kernel.stages, [&](const Stage& stage) {
      return ir::contains(stage.stores | std::views::transform(&Store::buffer), buffer);
    });
  }

  /// The partial results of one kernel are finished together, so that what needs several can follow there.
  int64_t add_finish(const Stage& finish, int64_t source) {
    Kernel own = kernel_of(program_, finish);
    if (const auto known = finishers_.find(source);
        known != finishers_.end() && known->second >= graph_.barrier()) {
      Kernel& kernel = kernels_[known->second];
      Kernel merged = append_stage(kernel, finish);
      if (merged.grid.size() == kernel.grid.size() && merged.grid.size() == own.grid.size() &&
          kernel.stages.size() < kMaxStages && may_share_kernel(own, kernel) &&
          !graph_.reaches_any(known->second, needed_by(finish))) {
        kernel = std::move(merged);
        return known->second;
      }
    }
    return finishers_[source] = add_kernel(std::move(own));
  }

  bool may_share_kernel(const Kernel& own, const Kernel& kernel) const {
    return !writes(own, plan::Space::state) || !writes(kernel, plan::Space::status);
  }

  std::vector<Candidate> candidates(const Stage& stage) {
    std::vector<Candidate> found;
    for (const Access& access : accesses(stage)) {
      if (access.writes) continue;
      const TensorType& type = program_.buffers[access.buffer].type;
      if (writers_.contains(access.buffer)) found.push_back({writers_[access.buffer], true, type.bytes()});
      if (type.elements() < stage.points()) continue;
      // Merging all the readers of one hyperparameter would keep them from running side by side.
      if (traits_.has_concurrent_kernels && type.elements() == 1 &&
          all_readers_[access.buffer] > kMaxSiblings)
        continue;
      for (const int64_t reader :
           readers_[access.buffer] | std::views::reverse | std::views::take(kMaxSiblings)) {
        found.push_back({reader, false, type.bytes()});
      }
    }
    std::ranges::stable_sort(found, std::greater<>(),
                             [](const Candidate& c) { return std::tuple(c.bytes, c.is_producer, c.node); });
    return found;
  }

  /// The kernel that took the stage in, or kNone.
  int64_t join(const Stage& stage, const Kernel& own, const std::set<int64_t>& before) {
    std::set<int64_t> tried;
    for (const Candidate& candidate : candidates(stage)) {
      Kernel& kernel = kernels_[candidate.node];
      if (candidate.node < graph_.barrier()) continue;
      if (!tried.insert(candidate.node).second || closed_.contains(candidate.node)) continue;
      if (!keeps_memory(stage, candidate.node, before)) continue;
      if (!may_share_kernel(own, kernel) || would_hold_up(stage, candidate.node, before)) continue;
      std::optional<Kernel> merged = share_loops(program_, kernel, stage);
      // A stage constrains a contraction's tiles, so it joins one only if it reads the result.
      const bool may_follow = kernel.stages[0].is<Contraction, Attention>()
                                  ? reads_from(stage, candidate.node)
                                  : before.contains(candidate.node) || sums_the_other_way(stage, kernel);
      if (!merged && may_follow && kernel.stages.size() < kMaxStages) merged = append_stage(kernel, stage);
      if (merged && arguments(program_, *merged).size() > kMaxArguments) continue;
      if (!merged || !is_gain(*merged, kernel, own) || graph_.reaches_any(candidate.node, before)) continue;
      kernel = std::move(*merged);
      return candidate.node;
    }
    return kNone;
  }

  /// Whether one sums a large operand's rows and the other its columns, as in a layer norm's gradients. They
  /// cannot share loops, but the second finds its tile in cache.
  static bool sums_the_other_way(const Stage& stage, const Kernel& kernel) {
    return stage.stores[0].combine != nullptr && std::ranges::any_of(kernel.stages, [&](const Stage& other) {
             return other.is_partial != stage.is_partial && other.points() == stage.points() &&
                    std::ranges::any_of(other.axes, &Axis::reduced);
           });
  }

  /// Whether a small stage would make a small kernel wait for a large one, while others still need the first.
  /// They could then never join the large one, as a loss's gradient joins the loss once it has the labels'
  /// count.
  bool would_hold_up(const Stage& stage, int64_t node, const std::set<int64_t>& before) const {
    if (!traits_.has_concurrent_kernels || large_nodes_.contains(node) || stage.points() > traits_.small_work)
      return false;
    const std::set<BufferId> own = arena_buffers(stage);
    const auto is_awaited = [&](const Stage& earlier) {
      return std::ranges::any_of(earlier.stores, [&](const Store& store) {
        return accesses_left_[store.buffer] > (own.contains(store.buffer) ? 1 : 0);
      });
    };
    return std::ranges::any_of(kernels_[node].stages, is_awaited) &&
           std::ranges::any_of(before, [&](int64_t other) {
             return large_nodes_.contains(other) && !graph_.reaches_any(other, {node});
           });
  }

  bool reads_from(const Stage& stage, int64_t node) const {
    return std::ranges::any_of(accesses(stage), [&](const Access& access) {
      const auto writer = writers_.find(access.buffer);
      return writer != writers_.end() && writer->second == node;
    });
  }

  std::set<BufferId> arena_buffers(const Stage& stage) const {
    std::set<BufferId> buffers;
    for (const Access& access : accesses(stage)) {
      if (program_.buffers[access.buffer].space == plan::Space::arena) buffers.insert(access.buffer);
    }
    return buffers;
  }

  /// The stages' order was chosen for its memory. To join a kernel, a stage moves ahead of the later ones,
  /// and the kernel moves behind those that the stage needs. Neither may keep more alive while others run.
  bool keeps_memory(const Stage& stage, int64_t node, const std::set<int64_t>& before) {
    // A pause parts the updates from the kernels before it, so they try later ones. Behind a collective, such
    // a kernel would hold up all that needs it.
    const auto is_collective = [&](int64_t later) { return kernels_[later].collective().has_value(); };
    if (!program_.variant.pauses.empty() &&
        std::any_of(before.upper_bound(node), before.end(), is_collective))
      return false;
    // One update would keep the next one's gradient, or its state from the host, and so on through the step.
    const auto feeds_update = [&](int64_t later) {
      const std::optional<plan::Collective> collective = kernels_[later].collective();
      return collective ? collective->kind == plan::Collective::Kind::reduce_scatter
                        : kernels_[later].is_transfer();
    };
    if (std::any_of(before.upper_bound(node), before.end(), feeds_update)) return false;
    const bool is_recomputed = stage.recomputed_flops > 0;
    const auto passed = large_nodes_.upper_bound(node);
    if (is_recomputed ? node + 1 == std::ssize(kernels_) : passed == large_nodes_.end()) return true;
    if (passed != large_nodes_.end() && large_nodes_.contains(node) &&
        before.lower_bound(*passed) != before.end())
      return false;
    int64_t growth = 0;
    for (const BufferId buffer : arena_buffers(stage)) {
      const bool dies = accesses_left_[buffer] == 1 &&
                        std::ranges::all_of(readers_[buffer], [&](int64_t reader) { return reader <= node; });
      growth += (!writers_.contains(buffer) ? 1 : dies ? -1 : 0) * program_.buffers[buffer].bytes();
    }
    return growth < (is_recomputed ? 1 : large_bytes_);
  }

  bool writes(const Kernel& kernel, plan::Space space) const {
    return std::ranges::any_of(kernel.stages, [&](const Stage& stage) {
      return std::ranges::any_of(
          stage.stores, [&](const Store& store) { return program_.buffers[store.buffer].space == space; });
    });
  }

  /// The most tiles that the kernel could have without waste.
  int64_t possible_tiles(const Kernel& kernel) const {
    const ir::Ints granules = tile_granules(program_, kernel, traits_);
    int64_t tiles = 1;
    for (size_t i = 0; i < granules.size(); ++i) tiles *= ceil_div(kernel.grid[i].extent, granules[i]);
    return tiles;
  }

  /// Whether the stages after the first do well on the tiles that it has chosen for itself.
  bool suits_block(Kernel kernel) const {
    const ir::Ints tile = tile_granules(program_, kernel, traits_);
    for (size_t i = 0; i < tile.size(); ++i) kernel.grid[i].tile = kernel.grid[i].step = tile[i];
    const int64_t results = kernel.stages[1].points();
    return std::ranges::all_of(kernel.stages | std::views::drop(1), [&](const Stage& stage) {
      const ir::Ints extents = step_extents(kernel, stage);
      const auto is_dense = [&](const Access& access) {
        const int64_t elements = program_.buffers[access.buffer].type.elements();
        const bool is_given =
            ir::contains(kernel.stages[0].stores | std::views::transform(&Store::buffer), access.buffer) ||
            access.buffer == kernel.stages[1].stores[0].buffer;
        // A sum has a kernel of its own to fall back on, so only a much smaller operand may be scattered.
        const bool is_reused = elements < results / (stage.is_partial ? kMinRunElements : 1);
        return is_given || is_reused || results < traits_.small_work ||
               contiguous_run(program_.address(access.buffer, *access.indices), extents) >= kMinRunElements;
      };
      if (stage.is_partial && terms_in_tile(stage, tile) < kMinTermsInBlock) return false;
      return stage.points() <= std::max(kMaxEpiloguePoints * results, traits_.small_work) &&
             std::ranges::all_of(accesses(stage), is_dense);
    });
  }

  bool is_gain(const Kernel& merged, const Kernel& first, const Kernel& second) const {
    const int64_t tiles = possible_tiles(merged);
    if (!first.stages[0].block_shape.empty()) return tiles == possible_tiles(first) && suits_block(merged);
    const auto keeps_parallel = [&](const Kernel& part, int64_t part_work) {
      return tiles >= std::min({traits_.min_tiles, part_work / traits_.small_work, possible_tiles(part)});
    };
    const int64_t room = traits_.max_tile_bytes / (streams_an_operand(merged) ? kMinStreamedReuse : 1);
    return keeps_parallel(first, work(first)) && keeps_parallel(second, work(second)) &&
           passed_bytes(program_, merged, tile_granules(program_, merged, traits_)) <= room;
  }

  /// Whether each tile of a contraction reads the whole of an operand that is too large for its cache.
  bool streams_an_operand(const Kernel& kernel) const {
    const Stage& first = kernel.stages[0];
    if (!first.is<Contraction>()) return false;
    return std::ranges::any_of(first.closure().loads, [&](const Expr* load) {
      for (int64_t axis = 0; axis < std::ssize(kernel.grid); ++axis) {
        if (depends_on_axis(load, first.axis_on(axis))) return false;
      }
      return program_.buffers[load->number].bytes() > 2 * traits_.max_tile_bytes;
    });
  }

  Program& program_;
  const passes::TargetTraits& traits_;
  ir::Ints accesses_left_;  ///< For each buffer, how many stages have yet to touch it.
  std::vector<size_t> all_readers_;
  int64_t large_bytes_ = kMinLargeBytes;
  std::set<int64_t> large_nodes_;  ///< Those that touch a large buffer.
  std::vector<Kernel> kernels_;
  passes::Dependencies graph_;
  std::set<int64_t> closed_;
  std::map<int64_t, int64_t> finishers_;  ///< By the kernel whose partial results they read.
  int64_t loops_in_kernel_ = 0;           ///< The open loops that will be one kernel.
  std::map<BufferId, int64_t> writers_;
  std::map<BufferId, ir::Ints> readers_;
};

void remove_unread_stores(Program& program) {
  std::set<BufferId> read;
  for (Kernel& kernel : std::views::reverse(program.kernels)) {
    for (Stage& stage : std::views::reverse(kernel.stages)) {
      std::erase_if(stage.stores, [&](const Store& store) {
        const Buffer& buffer = program.buffers[store.buffer];
        return buffer.space == plan::Space::arena && !buffer.is_carried && !read.contains(store.buffer);
      });
      for (const Access& access : accesses(stage)) read.insert(access.buffer);
    }
    std::erase_if(kernel.stages, [](const Stage& stage) {
      return stage.stores.empty() && !stage.is<LoopMark, PauseMark>();
    });
  }
  std::erase_if(program.kernels, [](const Kernel& kernel) { return kernel.stages.empty(); });
}

}  // namespace

void form_kernels(Program& program, std::vector<Stage> stages, const passes::TargetTraits& traits,
                  const std::function<bool(const Kernel&)>& is_closed) {
  KernelFormer former(program, stages, traits);
  for (Stage& stage : stages) {
    stop_if_cancelled();
    former.add(std::move(stage), is_closed);
  }
  former.finish();
  remove_unread_stores(program);
}

}  // namespace gradplan::codegen

#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>

#include "codegen/kernel/stage_kinds.h"
#include "plan/plan.h"

namespace gradplan::ir {
enum class AttentionPart : uint8_t;
}  // namespace gradplan::ir

/// The kernel IR: target-neutral loops over scalars. A kernel is a parallel grid of tiles, and each tile runs
/// a sequence of stages.
namespace gradplan::codegen {

/// Counts of points and operations stop here rather than overflow. Every stage has fewer points.
constexpr int64_t kMaxCount = int64_t{1} << 56;

inline int64_t saturating_product(int64_t a, int64_t b) {
  return b != 0 && a > kMaxCount / b ? kMaxCount : a * b;
}

struct Buffer {
  std::string name;
  TensorType type;
  ir::Ints strides;
  plan::Space space = plan::Space::arena;
  bool is_scratch = false;  ///< It lives within one tile, and `space` does not apply.
  int64_t slot = 0;         ///< Which state, input or output; or where in the constants.
  Location origin;
  bool is_carried = false;       ///< It passes a value from one trip of a loop to the next.
  bool is_read_updated = false;  ///< A stage reads its value from after an update in place.
  bool is_exchanged = false;     ///< A transfer touches it, so it keeps its strides and is not reused.
  int64_t after = 0;             ///< As in plan::Buffer.

  int64_t bytes() const;
  /// Its axes from the largest stride to the smallest.
  ir::Ints layout() const;
};

/// Dense strides for `shape` with its axes in the order of `layout`, outermost first.
ir::Ints strides_in_layout(const Shape& shape, const ir::Ints& layout);

struct Axis {
  int64_t extent = 1;
  bool reduced = false;
  int64_t grid_axis = kNone;  ///< If set, a tile covers only its own part of this axis.
};

struct Store {
  BufferId buffer = 0;
  Indices indices;
  const Expr* value = nullptr;
  /// If set, the op that combines `value` over the stage's reduced axes. Else it is stored at every point.
  const ir::OpDef* combine = nullptr;
  ir::AttentionPart part{};  ///< In a stage of attention, what it holds. `value` then only has its type.
  bool is_streamed = false;  ///< Its vectors of whole cache lines are aligned, and pass the cache by.
};

/// The expressions that some roots depend on, operands first.
struct ExprClosure {
  std::vector<const Expr*> roots;
  std::vector<const Expr*> exprs;
  std::vector<const Expr*> loads;
};

/// Loops over some axes, whose stores say what they compute.
struct Stage {
  std::string label;  ///< The op that it was made for. Like `origin`, it is for people only.
  Location origin;
  std::vector<Axis> axes;
  std::vector<Store> stores;
  StageKind kind;
  /// For attention and a BlockProduct, the positions of each axis that a GPU's block covers at once. They may
  /// pass the axis's end.
  ir::Ints block_shape;
  int64_t recomputed_flops = 0;     ///< The part of flops() that repeats earlier work.
  bool is_weight_gradient = false;  ///< Of a convolution. Only an update waits for it.
  bool is_glued = false;            ///< It must be in the kernel of the stage before it.
  bool is_partial = false;          ///< Its reduced axes may follow the grid. See partial_results.h.
  int64_t repeats = 1;              ///< The trips of the loops around it within its kernel.
  /// For a buffer whose values overwrite each other: the ones that it touches, counting from 0. Else just 0.
  std::map<BufferId, Range> generations;
  /// Kept by closure(), since schedules ask for it many times between two changes.
  mutable std::shared_ptr<const ExprClosure> known_closure;

  template <class... Kinds>
  bool is() const {
    return (std::holds_alternative<Kinds>(kind) || ...);
  }
  /// Null for a stage of another kind.
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&kind);
  }
  template <class Kind>
  Kind* as() {
    return std::get_if<Kind>(&kind);
  }
  /// These are null for a stage that has none.
  const RegisterTile* register_tile() const;
  const BlockProduct* block_product() const;
  const LineAxes* line() const;

  int64_t points() const;
  /// Every expression, operands first.
  std::vector<const Expr*> exprs() const { return closure().exprs; }
  /// It lasts until the stage changes.
  const ExprClosure& closure() const;
  /// The stage's axis that follows a grid axis, or kNone.
  int64_t axis_on(int64_t grid_axis) const;
  void substitute(Substitution& substitution);
};

/// Tiles cover `tile` positions each, and walk them `step` at a time in a counted loop.
struct GridAxis {
  int64_t extent = 1;
  int64_t tile = 1;
  int64_t step = 1;

  int64_t tiles() const { return ceil_div(extent, tile); }
};

/// A library's way to do a kernel's contraction.
struct LibraryCall {
  plan::LibraryOperation operation;
  std::vector<plan::Argument> arguments;
  bool is_whole = false;     ///< It does all of its kernel's work, so no other stage may join that.
  bool is_preferred = true;  ///< As in plan::LibraryRoute.
};

struct Kernel {
  std::vector<GridAxis> grid;  ///< The last one changes fastest from tile to tile.
  std::vector<Stage> stages;
  /// How many stages, from the first, run in the counted loop. Their reductions carry over from step to step.
  int64_t looped_stages = 0;
  int64_t threads = 0;  ///< CUDA: in each block.
  /// If not empty, independent kernels whose tiles follow each other in one launch. `stages` then has all of
  /// theirs.
  std::vector<Kernel> parts;

  // CUDA: other ways to do the same, among which the GPU chooses. They are no part of this kernel's code.
  std::optional<LibraryCall> library;
  std::vector<Kernel> finish;   ///< None or one. It follows the library, and does the rest.
  std::vector<Kernel> tilings;  ///< They have this kernel's arguments.

  /// Its parts, or else itself.
  std::span<const Kernel> each_part() const { return parts.empty() ? std::span(this, 1) : std::span(parts); }
  int64_t tiles() const;
  /// Set if the kernel is nothing but a mark.
  std::optional<LoopMark> mark() const;
  std::optional<plan::Collective> collective() const;
  /// Whether it is a collective, or a copy to or from the host.
  bool is_transfer() const { return stages[0].is<plan::Collective, plan::Copy>(); }
  bool is_pause() const { return stages[0].is<PauseMark>(); }
  bool has_code() const {
    return stages.size() > 1 || !stages[0].is<LoopMark, PauseMark, plan::Collective, plan::Copy>();
  }
};

/// One function on its way to a plan variant.
struct Program {
  ExprPool pool;
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;  ///< In an order that is right if they run one after another.
  plan::Variant variant;        ///< Its inputs, outputs, checks and pauses are set from the start.

  BufferId add_buffer(Buffer buffer);
  /// A dense arena buffer with its axes in the order of `layout`, or row-major.
  BufferId add_temporary(std::string name, const TensorType& type, const Location& origin,
                         const ir::Ints& layout = {});
  /// The offset in elements.
  Index address(BufferId buffer, const Indices& indices) {
    return pool.dot(indices, buffers[buffer].strides);
  }
  Index address(const Expr* load) { return address(load->number, load->indices); }
  const Expr* load(BufferId buffer, Indices indices, const Expr* guard = nullptr) {
    return pool.load(buffer, buffers[buffer].type.dtype, std::move(indices), guard);
  }
  /// Appends an axis to `stage`, unless it has a single position, and gives the position along it.
  Index add_axis(Stage& stage, Axis axis);
  /// Where the current step starts on a grid axis.
  Index origin(const Kernel& kernel, int64_t grid_axis);
};

/// Makes the axis `split` two, of which the second has the extent `inner`. Needs a stage with no grid.
void split_axis(Program& program, Stage& stage, int64_t split, int64_t inner);

struct Access {
  BufferId buffer;
  const Indices* indices;
  bool writes;
};

/// A stage's loads, then its stores.
std::vector<Access> accesses(const Stage& stage);

/// The buffers other than scratch that a kernel touches, in the order of its parameters.
std::vector<plan::Argument> arguments(const Program& program, const Kernel& kernel);
/// Those, and then what only its library call touches.
std::vector<plan::Argument> launch_arguments(const Program& program, const Kernel& kernel);
/// A kernel's scratch buffers, and where each starts in a tile's scratch memory.
struct ScratchLayout {
  std::vector<std::pair<BufferId, int64_t>> offsets;
  int64_t bytes = 0;
};
ScratchLayout scratch_layout(const Program& program, const Kernel& kernel);

int64_t flops(const Stage& stage);
/// The stage that takes the most time, which names the kernel.
const Stage& main_stage(const Kernel& kernel);
/// Time in units of one element of a light elementwise op.
int64_t work(const Stage& stage);
int64_t work(const Kernel& kernel);

}  // namespace gradplan::codegen

#pragma once

#include <map>
#include <optional>
#include <span>

#include "codegen/kernel/block_stages.h"
#include "plan/plan.h"

namespace gradplan::ir {
enum class AttentionPart : uint8_t;
}  // namespace gradplan::ir

/// The kernel IR: target-neutral loops over scalars. A kernel is a parallel grid of tiles, and each tile runs
/// a sequence of stages.
namespace gradplan::codegen {

constexpr int64_t kNone = -1;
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
  bool is_exchanged = false;     ///< A collective touches it, so it keeps its strides and is not reused.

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
};

/// A reduction that makes a whole line of results in one walk along its terms, in order. It reads back the
/// line as it goes.
struct Walk {
  enum class Kind : uint8_t {
    /// Each result starts as `initial`, and the terms whose `destination` it is are combined into it, or else
    /// replace it. A tile may own any part of the line.
    scatter,
    /// The results are the positions of the first terms in a stable sort. Both axes count as reduced.
    ascending,
    descending,
  };

  Kind kind = Kind::scatter;
  int64_t term_axis = kNone;
  int64_t line_axis = kNone;
  const Expr* destination = nullptr;  ///< An i64, which may be off the line.
  const Expr* initial = nullptr;
};

/// The block of a contraction's result that stays in registers: rows x vectors.
struct RegisterTile {
  int64_t vector_axis = kNone;
  int64_t vectors = 1;
  int64_t lanes = 1;  ///< In each vector.
  struct Rows {
    int64_t axis = kNone;
    int64_t count = 1;
  };
  Rows inner;
  Rows outer;  ///< Used when the inner axis is too short to fill the registers.

  /// The positions along the vector axis.
  int64_t panel() const { return vectors * lanes; }
};

/// The start or end of a run of kernels that repeats. Nothing moves across it.
struct LoopMark {
  bool opens = false;
  int64_t trips = 0;
  bool is_in_kernel = false;  ///< The loop is to be one kernel, with the marks among its stages.
};

/// A loop nest. At each point it first computes every value, then does every store.
struct Stage {
  std::string label;  ///< The op that it was made for.
  Location origin;
  std::vector<Axis> axes;
  std::vector<Store> stores;
  std::optional<Walk> walk;  ///< If set, it has one store, whose value is the term.
  /// It has one store, the sum of products of two loads with affine addresses, which may be widened from
  /// 16 bits.
  bool is_contraction = false;
  bool is_convolution = false;  ///< Or a gradient of one. It decides a contraction's precision.
  std::optional<RegisterTile> register_tile;
  std::optional<LoopMark> mark;  ///< If set, the stage does nothing else.
  int64_t recomputed_flops = 0;  ///< The part of flops() that repeats earlier work.
  /// If set, the stage has no code and no axes. It has a store of a load for each buffer that it exchanges.
  std::optional<plan::Collective> collective;
  std::optional<Attention> attention;
  std::optional<BlockProduct> block_product;
  /// For those two, the positions of each axis that a block covers at once. They may pass the axis's end.
  ir::Ints box;
  bool is_glued = false;  ///< It must be in the kernel of the stage before it.
  int64_t repeats = 1;    ///< The trips of the loops around it within its kernel.
  /// For a buffer whose values overwrite each other: the ones that it touches, counting from 0. Else just 0.
  std::map<BufferId, Range> generations;

  int64_t points() const;
  /// Every expression, operands first.
  std::vector<const Expr*> exprs() const;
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

struct Kernel {
  std::vector<GridAxis> grid;  ///< The last one changes fastest from tile to tile.
  std::vector<Stage> stages;
  /// How many stages, from the first, run in the counted loop. Their reductions carry over from step to step.
  int64_t looped_stages = 0;
  std::optional<plan::LibraryProduct> product;
  /// For a product, its arguments. Otherwise unset: they are whatever the stages touch.
  std::vector<plan::Argument> product_arguments;
  int64_t threads = 0;  ///< CUDA: in each block.
  /// If not empty, independent kernels whose tiles follow each other in one launch. `stages` then has all of
  /// theirs.
  std::vector<Kernel> parts;

  /// Its parts, or else itself.
  std::span<const Kernel> each_part() const { return parts.empty() ? std::span(this, 1) : std::span(parts); }
  int64_t tiles() const;
  /// Set if the kernel is nothing but a mark.
  std::optional<LoopMark> mark() const { return stages.size() == 1 ? stages[0].mark : std::nullopt; }
  const std::optional<plan::Collective>& collective() const { return stages.front().collective; }
  bool has_code() const { return !mark() && !collective(); }
};

/// One function on its way to a plan variant.
struct Program {
  ExprPool pool;
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;  ///< In an order that is right if they run one after another.
  plan::Variant variant;        ///< Its inputs, outputs and checks are set from the start.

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

struct Access {
  BufferId buffer;
  const Indices* indices;
  bool writes;
};

/// A stage's loads, then its stores.
std::vector<Access> accesses(const Stage& stage);

/// The buffers other than scratch that a kernel touches, in the order of its parameters.
std::vector<plan::Argument> arguments(const Program& program, const Kernel& kernel);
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

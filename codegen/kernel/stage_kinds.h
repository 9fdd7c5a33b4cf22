#pragma once

#include <array>
#include <memory>
#include <variant>

#include "codegen/kernel/expr.h"
#include "plan/plan.h"
#include "support/precision.h"

/// What a stage can be. Each kind holds what only it needs.
namespace gradplan::codegen {

constexpr int64_t kNone = -1;

/// A map or a reduction: at each point it computes every value, and then does every store.
struct LoopNest {};

/// The block of a contraction's result that a CPU keeps in registers: rows x vectors.
struct RegisterTile {
  int64_t vector_axis = kNone;
  int64_t vectors = 1;
  int64_t lanes = 1;  ///< In each vector.
  struct Rows {
    int64_t axis = kNone;
    int64_t count = 1;
  };
  Rows inner;
  Rows outer;         ///< Used when the inner axis is too short to fill the registers.
  int64_t terms = 1;  ///< In each element of a packed operand, and so at each of the stage's points.

  /// The positions along the vector axis.
  int64_t panel() const { return vectors * lanes; }
};

/// A contraction as a GPU's block does it: a loop over matrix products of [rows, terms] by [terms, columns],
/// through tiles in shared memory.
struct BlockProduct {
  /// Some of the stage's axes, from the outermost. Their part of the block shape, flattened, is padded to
  /// `size`.
  struct Side {
    ir::Ints axes;
    int64_t size = 1;
  };

  /// The rows' factor sees two axes only through position + step * tap, as a convolution's image does.
  struct Slide {
    int64_t position_axis = kNone;  ///< One of the rows'.
    int64_t tap_axis = kNone;       ///< It is none of the terms': each step goes through all of it.
    int64_t taps = 1;
    int64_t step = 1;
  };

  Side rows;
  Side columns;
  Side terms;
  size_t row_factor = 0;  ///< Which of the two factors changes along the rows.
  int64_t row_warps = 1;
  int64_t column_warps = 1;
  int64_t slots = 1;  ///< How many steps' tiles are in shared memory at once.
  Precision precision = Precision::f32;
  std::vector<Slide> slides;  ///< With any, the rows' tile is a window that serves all of their taps.

  int64_t taps() const {
    int64_t count = 1;
    for (const Slide& slide : slides) count *= slide.taps;
    return count;
  }
};

struct ConvolutionForm;

/// The stage has one store, the sum of products of two loads with affine addresses, which may be widened from
/// 16 bits.
struct Contraction {
  bool is_convolution = false;  ///< Or a gradient of one. It decides the precision.
  std::variant<std::monostate, RegisterTile, BlockProduct> tile;  ///< The target's schedule chooses it.
  std::shared_ptr<const ConvolutionForm> form;                    ///< May be null.
  int64_t parts = 1;  ///< Its terms are cut into this many, and it stores a sum for each.
};

/// A scatter and a sort each make a whole line of results by going through its terms in order, and read the
/// line back as they go. The stage has one store, whose value is the term.
struct LineAxes {
  int64_t term_axis = kNone;
  int64_t line_axis = kNone;
};

/// Each result starts as `initial`, and the terms whose `destination` it is are combined into it, or else
/// replace it. A tile may own any part of the line.
struct Scatter {
  LineAxes line;
  const Expr* destination = nullptr;  ///< An i64, which may be off the line.
  const Expr* initial = nullptr;
  /// If set, an i32: each result has this many terms of its own, which the term axis counts. So no
  /// destination needs a test.
  const Expr* run_length = nullptr;
};

/// The results are the positions of the first terms in a stable sort. Both axes count as reduced. A
/// target may add a second store, as room to work in.
struct Sort {
  LineAxes line;
  bool is_descending = false;
};

/// One or two parts of attention. Its stage has the batch's axes, and then always these five.
struct Attention {
  enum Role : uint8_t { query, key, mask, largest, inverse_sum, value, cotangent, overlap, kept };

  int64_t query_axis = 0;
  int64_t key_axis = 0;
  int64_t width_axis = 0;  ///< Of the queries and keys.
  int64_t value_axis = 0;  ///< Of the values and cotangents.
  int64_t norm_axis = 0;   ///< Of the norm's two numbers.
  /// By role, or null. With no `largest`, the stage finds the norm itself as it goes along the keys.
  std::array<const Expr*, kept + 1> operands{};
  bool is_causal = false;
  double scale = 1;
  Precision precision = Precision::f32;
};

/// The start or end of a run of kernels that repeats. Its stage does nothing else, and nothing moves across
/// it.
struct LoopMark {
  bool opens = false;
  int64_t trips = 0;
  bool is_in_kernel = false;  ///< The loop is to be one kernel, with the marks among its stages.
};

/// Where a run can stop. Its stage does nothing else, and nothing moves across it.
struct PauseMark {};

/// The stage of a collective or a copy has no code and no axes, and a store of a load for each buffer that it
/// exchanges.
using StageKind = std::variant<LoopNest, Contraction, Scatter, Sort, Attention, plan::Collective, plan::Copy,
                               LoopMark, PauseMark>;

}  // namespace gradplan::codegen

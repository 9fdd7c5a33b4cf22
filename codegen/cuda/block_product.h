#pragma once

#include "codegen/cuda/alignment.h"
#include "codegen/cuda/machine.h"

namespace gradplan::codegen::cuda {

/// The load that a product's factor is, but for a conversion from 16 bits.
const Expr* load_of(const Expr* factor);
/// One of the two loads that a contraction multiplies.
inline const Expr* factor_of(const Stage& contraction, size_t index) {
  return load_of(contraction.stores[0].value->operands[index]);
}

/// Whether both factors are reused enough to be worth tiles in shared memory.
bool is_worth_tiles(Program& program, const Stage& contraction, const Machine& machine);

/// The shapes that a product of such operands may have.
std::vector<ProductShape> product_shapes(DType operands);

/// One way for a block to do a contraction.
struct Tiling {
  BlockProduct product;
  ir::Ints block_shape;
  int64_t parts = 1;         ///< The terms are best cut into this many.
  double time = 0;           ///< An estimate.
  double time_in_steps = 0;  ///< The part of it that is not spent on the results.

  void apply_to(Stage& contraction) const;
};

constexpr double kNeverSplit = 0;

/// One for each shape and each kind of window, the fastest first. The traffic of parts counts `split_price`
/// times.
std::vector<Tiling> rank_tilings(Program& program, const Stage& contraction, const Machine& machine,
                                 double split_price);

/// The widest vector along `axis` with which a tile of `load` can be copied, when tiles cover `block shape`.
Vector copied_vector(Program& program, const Stage& stage, const ir::Ints& shape, const Expr* load,
                     int64_t axis);

/// The row length of a result's tile in shared memory, which puts neighbouring rows in other banks.
inline int64_t result_pitch(int64_t columns) { return columns + 8; }
/// A product's very short rows do that with no gap between them.
int64_t result_pitch(const Stage& contraction);

/// How much of a side the result's tile reaches.
int64_t used_size(const Stage& contraction, const BlockProduct::Side& side);

/// How many times a block copies tiles of the factors, and multiplies them.
int64_t steps_of(const Stage& contraction);

/// The shared memory for the tiles of the factors.
int64_t operand_bytes(const Stage& contraction);

}  // namespace gradplan::codegen::cuda

#pragma once

#include "ir/ops.h"
#include "passes/winograd/transforms.h"

namespace gradplan::passes {

/// Any of the three 2-D convolutions as a correlation of an image with filters, group by group.
struct Correlation {
  explicit Correlation(const ir::Op& op);

  int64_t tiles_along(int64_t axis, int64_t side) const { return ceil_div(result_shape[axis], side); }
  int64_t tiles(int64_t side) const { return batch * tiles_along(2, side) * tiles_along(3, side); }
  int64_t terms() const { return stride * stride * inputs; }

  ir::ConvGeometry geometry;
  int64_t groups;
  int64_t stride;
  Shape weight_shape;
  Shape result_shape;
  int64_t batch = 0;
  int64_t inputs = 0;   ///< Channels of a group.
  int64_t outputs = 0;  ///< Likewise.
  int64_t taps = 0;     ///< Of one phase of the stride.
};

/// The images of a correlation may be the planes of `count` slabs of a volume. Each slab of the operand then
/// has `taps` - 1 more planes than the `depth` of its results, and the op's channels are those of `taps`
/// planes.
struct Slabs {
  int64_t count = 1;
  int64_t depth = 0;
  int64_t taps = 1;
};

/// Builds the parts of a correlation whose results come in tiles of `side` by `side`.
class TiledCorrelation {
 public:
  TiledCorrelation(const ir::Op& op, int64_t side, Slabs slabs = {});

  /// Of the op's first operand.
  ir::Value transform_image(ir::Value x) const;
  /// For a `conv` and for a `conv_input_grad`.
  ir::Value transform_weight(ir::Value weight) const;
  ir::Value transform_flipped_weight(ir::Value weight) const;

  /// These take what the functions above give.
  ir::Value correlate(ir::Value image, ir::Value filters) const;
  ir::Value weight_gradient(ir::Value image, ir::Value dy) const;

 private:
  ir::Value by_depth_tap(ir::Value image) const;

  Correlation c_;
  Slabs slabs_;
  Transforms f_;
  int64_t rows_;
  int64_t columns_;
  int64_t panel_;
};

}  // namespace gradplan::passes

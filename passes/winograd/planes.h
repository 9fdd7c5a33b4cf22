#pragma once

#include "ir/ir.h"

namespace gradplan::passes {

/// Any of the three 3-D convolutions as a 2-D one on each plane of its result. The input planes that the taps
/// in depth meet serve as further channels.
class ByPlanes {
 public:
  /// Whether it is a 3-D convolution with no stride, dilation or groups.
  static bool takes(const ir::Op& op);

  ByPlanes(const ir::Op& op, const ir::Values& operands);

  /// Builds the 2-D convolution of the first trip, to weigh it.
  const ir::Op& sample(int64_t trips) const;
  /// The op's result, from `trips` runs on equally many planes.
  ir::Value build(int64_t trips) const;

  /// Of the result, or for a weight's gradient, of the cotangent.
  int64_t planes() const { return batch_ * depth_; }

 private:
  ir::Value sources() const;
  ir::Value weight() const;
  ir::Value convolve(ir::Value image, ir::Value sources, ir::Value other) const;

  const ir::Op& op_;
  const ir::Values& operands_;
  bool sums_;
  int64_t batch_;
  int64_t depth_;
  int64_t taps_;
};

}  // namespace gradplan::passes

#pragma once

#include "passes/winograd/correlation.h"

namespace gradplan::passes {

/// Any of the three 3-D convolutions by Winograd's method within each plane. A plane is transformed once, and
/// the product sums over the planes that the taps in depth meet, as it does over channels.
class ByPlanes {
 public:
  /// Whether it is a 3-D convolution with no stride, dilation or groups.
  static bool takes(const ir::Op& op);

  ByPlanes(const ir::Op& op, const ir::Values& operands);

  /// Whether a trip would get whole samples, or an equal part of one that is thick enough.
  bool allows(int64_t trips) const;
  /// What one trip has, if it takes `trips` to go through all planes.
  Slabs slabs(int64_t trips) const;
  /// Builds a 2-D convolution with the work of one trip, which is never run.
  const ir::Op& sample(int64_t trips) const;
  /// The op's result, from `trips` runs on equally many planes, in tiles of `side` by `side`.
  ir::Value build(int64_t trips, int64_t side) const;

  /// Of the result, or for a weight's gradient, of the cotangent.
  int64_t planes() const { return batch_ * depth_; }

 private:
  ir::Value sources(const Slabs& slabs) const;
  ir::Value weight() const;

  const ir::Op& op_;
  const ir::Values& operands_;
  bool sums_;
  int64_t batch_;
  int64_t depth_;
  int64_t taps_;
};

}  // namespace gradplan::passes

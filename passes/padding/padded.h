#pragma once

#include <set>
#include <vector>

#include "ir/ops.h"
#include "passes/padding/samples.h"

namespace gradplan::passes {

/// The axes that a reshape has merged into one, from the outermost on. Each keeps its own padding, so
/// [8, n] merges into an axis with eight gaps. Only the first may be fixed. The first sample has the bounds.
using Factors = std::vector<Series>;

/// Joins each fixed factor to the one before it.
Factors normalized(const Factors& factors);

struct PaddedAxis {
  Factors factors;
  bool is_uniform = false;  ///< The value is the same all along it, padding included, so any factors will do.

  bool varies() const { return !is_fixed(factors.back()); }
};

/// A value at its bounds. Its padding holds anything, unless it is zeroed.
struct Padded {
  ir::Value value;
  std::vector<PaddedAxis> axes;
  bool is_zeroed = false;
};

/// Builds the ops that tell padding from elements, by the run-time sizes.
class Padding {
 public:
  /// `sizes` has each size's series, and `values` its i64 scalar.
  Padding(const std::vector<Series>& sizes, ir::Values values);

  /// The op that refusals name.
  void work_on(const ir::Op& op) { op_ = &op; }
  /// Refuses a length that could pass its bound, or that follows no formula.
  void admit(const Series& length);

  /// The number at run time, at each element of `type`.
  ir::Value number(const Series& series, const TensorType& type);
  ir::Value number(const std::vector<double>& numbers, const TensorType& type);
  /// 0, 1, 2... as i64.
  ir::Value positions(int64_t count) const;
  /// Which positions of such an axis are elements.
  ir::Value is_element(const Factors& factors);
  /// Where the elements with these row-major numbers lie, in such an axis.
  ir::Value place_of(ir::Value numbers, const Factors& factors);

  /// With `fill` in the padding of these axes.
  Padded filled(Padded x, const ir::Ints& axes, double fill);
  Padded zeroed(Padded x);
  /// With the elements of an axis moved to where they lie under other factors.
  Padded refactored(Padded x, int64_t axis, const Factors& factors);
  /// With all of an axis's padding at its end, or all axes'.
  Padded compact(const Padded& x, int64_t axis);
  Padded compact(Padded x);
  /// `lengths` are those of the result's axes.
  Padded reshaped(Padded x, const std::vector<Series>& lengths);

  Formula formula_of(const Series& series);

 private:
  ir::Value build(const Formula& formula) const;

  std::vector<Series> sizes_;
  ir::Values values_;
  Fitter fitter_;
  std::set<Series> admitted_;
  const ir::Op* op_ = nullptr;
};

/// The elements of `x` at the `positions` along an axis, which are a vector.
ir::Value take(ir::Value x, int64_t axis, ir::Value positions);
/// Selects by a scalar.
ir::Value where(ir::Value flag, ir::Value if_true, const ir::Operand& if_false);

}  // namespace gradplan::passes

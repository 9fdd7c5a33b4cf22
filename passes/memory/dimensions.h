#pragma once

#include "ir/op_def.h"

namespace gradplan::passes {

/// In place of an axis, for a value that is not cut.
constexpr int64_t kWhole = ir::kNoAxis;

/// A way to do an op chunk by chunk: chunk i of the result needs only chunk i of each operand that is cut.
struct Dimension {
  /// The result's axis that is cut. With kWhole, each chunk gives a partial result, to be combined.
  int64_t result_axis = kWhole;
  ir::Ints operand_axes;  ///< For each operand its axis that is cut, or kWhole.
  int64_t parts = 0;      ///< The number of chunks must divide this.
};

/// The ways to cut a primitive into two or more chunks.
std::vector<Dimension> dimensions_of(const ir::Op& op);

/// Builds one of `trips` chunks of `op` on `operands`, which are cut already. `trip` gives the i32 number of
/// the chunk. If `parts` is given, the axis is that many equal parts, which `trips` need not divide.
ir::Value build_chunk(ir::Builder& builder, const ir::Op& op, const Dimension& dimension,
                      const ir::Values& operands, int64_t trips, const std::function<ir::Value()>& trip,
                      int64_t parts = 0);

/// The size of each of `trips` chunks of an axis of so many `parts`. The last chunk may reach past its end.
inline int64_t chunk_size(int64_t size, int64_t parts, int64_t trips) {
  return size / parts * ceil_div(parts, trips);
}

/// For each element of `shape`, its position along `axis` plus the i32 scalar `start`.
ir::Value positions_from(ir::Value start, const Shape& shape, int64_t axis);

/// So many positions of `whole` along `axis`, from the i32 scalar `start` on. Those outside it are zero.
ir::Value take_rows(ir::Value whole, int64_t axis, ir::Value start, int64_t count);

}  // namespace gradplan::passes

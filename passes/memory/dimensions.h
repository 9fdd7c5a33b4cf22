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
/// the chunk.
ir::Value build_chunk(ir::Builder& builder, const ir::Op& op, const Dimension& dimension,
                      const ir::Values& operands, int64_t trips, const std::function<ir::Value()>& trip);

}  // namespace gradplan::passes

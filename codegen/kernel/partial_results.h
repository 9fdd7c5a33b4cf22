#pragma once

#include <set>

#include "codegen/kernel/kernel.h"

/// A reduction whose terms lie in many tiles. Each tile stores a row of partial results, and a stage of a
/// later kernel finishes them. So a sum can be taken in the kernel that makes its terms, whatever its tiles
/// are.
namespace gradplan::codegen {

/// Makes a reduction of one store write partial results, to a new buffer that has a single row for now.
Stage as_partial(Program& program, Stage reduction);

/// The stage that combines `rows` rows of the buffer `partials` into what `reduction` stores.
Stage finishing_stage(Program& program, const Stage& reduction, BufferId partials, int64_t rows);

/// How many terms of each result of a stage a tile has, if it covers `tile` positions of each grid axis.
int64_t terms_in_tile(const Stage& stage, const ir::Ints& tile);
/// How many such tiles share each result.
int64_t partial_rows(const Stage& stage, const ir::Ints& tile);

/// Settles the rows of partial results, kernel by kernel in their order.
class PartialRows {
 public:
  explicit PartialRows(Program& program) : program_(program) {}

  /// Before the kernel's tiles are chosen: its finishing stages learn how many rows there are.
  void read_by(Kernel& kernel) const;
  /// After: each tile gets its row.
  void written_by(Kernel& kernel);

 private:
  Program& program_;
  std::set<BufferId> buffers_;
};

}  // namespace gradplan::codegen

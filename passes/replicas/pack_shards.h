#pragma once

#include <span>

#include "ir/ir.h"

namespace gradplan::passes {

/// A row for each replica's part of `whole`, with zeros past its end.
ir::Value in_rows(ir::Value whole, int64_t replicas);

/// One collective in place of several `gather_shards`, or several `scatter_shards`, of one dtype, with the
/// fused ops that pack their `operands` and unpack their results. A single one that needs no padding needs
/// neither.
ir::Values exchange_packed(std::span<const ir::Op* const> members, const ir::Values& operands);

}  // namespace gradplan::passes

#pragma once

#include "codegen/kernel/stage_builder.h"
#include "passes/fusion/storage.h"

namespace gradplan::codegen {

/// The stored values that a collective may overwrite, since nothing else reads them.
passes::ValueSet spent_by_collectives(const ir::Function& function);

/// Appends a collective's stage, and gives its results their buffers. A bucket takes over the buffers of its
/// operands that are `spent`, so their producers write straight into it. Other operands are copied first.
void lower_collective(LoweringContext& context, const ir::Op& op, const passes::ValueSet& spent,
                      std::vector<Stage>& stages);

/// Appends the stage of a `to_host` or a `from_host`. The copy has its source's strides.
void lower_host_copy(LoweringContext& context, const ir::Op& op, std::vector<Stage>& stages);

}  // namespace gradplan::codegen

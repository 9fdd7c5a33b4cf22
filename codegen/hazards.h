#pragma once

#include <vector>

#include "plan/plan.h"

/// Which launches must not overlap. One trip of a loop stands for all, since trips do not overlap.
namespace gradplan::codegen {

/// For each launch, the earlier ones that must end before it starts, in order. Most of those that follow from
/// the others are left out.
using Dependencies = std::vector<std::vector<int64_t>>;

/// Orders every two launches that touch one buffer, unless both only read.
Dependencies data_hazards(const plan::Variant& variant);

/// Also orders each arena buffer's first write after every use of the buffers that had its bytes before.
Dependencies data_and_reuse_hazards(const plan::Variant& variant);

}  // namespace gradplan::codegen

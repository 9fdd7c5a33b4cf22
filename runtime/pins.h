#pragma once

#include "runtime/instance.h"

namespace gradplan::runtime {

/// Chooses the way of every tuned launch of a CUDA plan, as its first run on this GPU would, and stores the
/// choices in the plan. Those for other GPUs and libraries stay. Throws UserError.
void pin_ways(plan::Plan& plan, const Options& options);

}  // namespace gradplan::runtime

#pragma once

#include "passes/target_traits.h"
#include "plan/plan.h"

namespace gradplan::codegen {

/// Needs a plan whose launches are all on stream 0, with its arena packed for their order. Spreads each
/// variant over at most `streams` streams, with the waits that make it right however they interleave.
///
/// It packs the arena again to leave room for overlap. That may take the plan up to `memory_budget`, or with
/// none, add a sixteenth to the arena. Where there is no room, launches wait for their bytes instead.
void plan_streams(plan::Plan& plan, int64_t streams, std::optional<int64_t> memory_budget,
                  const passes::TargetTraits& traits);

}  // namespace gradplan::codegen

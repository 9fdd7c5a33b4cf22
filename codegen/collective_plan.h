#pragma once

#include "passes/memory/packing.h"
#include "plan/plan.h"

/// What the memory plan does for the launches that are collectives.
namespace gradplan::codegen {

/// Sets each collective's count. Its buffers then live at least until its result is first needed, and those
/// of a bucket share one lifetime.
void complete_collectives(plan::Variant& variant, int64_t alignment);

/// passes::pack() for the variant's buffers, which puts those of a bucket one after another.
passes::Packing pack_with_buckets(const plan::Variant& variant, std::vector<passes::Lifetime> lifetimes,
                                  int64_t alignment, const passes::PackingEffort& effort = {});

/// For a CPU variant whose arena is packed: moves the collectives to a second stream, and makes a
/// launch wait for one only if they touch the same bytes.
void overlap_collectives(plan::Variant& variant);

}  // namespace gradplan::codegen

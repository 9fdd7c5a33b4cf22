#pragma once

#include "plan/plan.h"

/// What a variant's copies to and from the host need of memory.
namespace gradplan::codegen {

/// Places each buffer of the host arena, and keeps the source of a copy to the host alive while later
/// launches run, so that they need not wait for its bytes.
void complete_copies(plan::Variant& variant, int64_t alignment);

/// The size of the host arena that its buffers lie in.
int64_t host_arena_bytes(const plan::Variant& variant);

}  // namespace gradplan::codegen

#pragma once

#include <string_view>

#include "plan/plan.h"

/// What a well-formed plan exchanges among its replicas.
namespace gradplan::plan {

constexpr int64_t kMaxReplicas = 1 << 14;

std::string_view to_string(Collective::Kind kind);

/// Whether all of the replicas must run it together.
bool has_collectives(const Variant& variant);

/// The bytes that a replica sends in one collective, and as many that it receives, if the replicas form a
/// ring.
int64_t sent_bytes(const Collective& collective, int64_t replicas);

}  // namespace gradplan::plan

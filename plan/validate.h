#pragma once

#include <optional>
#include <string>

#include "plan/plan.h"

namespace gradplan::plan {

/// Limits that keep every sum and product that the runtime forms within 64 bits.
constexpr int64_t kMaxBytes = kMaxElements * 8;
constexpr int64_t kMaxScratchBytes = int64_t{1} << 40;
constexpr int64_t kMaxTiles = INT32_MAX;
constexpr int64_t kMaxStreams = 64;

/// Describes the plan's first fault, if it has one. Without one, every enumerator, index, offset and size is
/// in range, names are unique, nothing writes an input or a constant, nothing writes state before a commit
/// point, and all that verify() proves holds. The code itself is not examined.
std::optional<std::string> find_fault(const Plan& plan);

}  // namespace gradplan::plan

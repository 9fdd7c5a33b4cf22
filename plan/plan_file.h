#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "plan/plan.h"

/// The plan file, which docs/plan-format.md describes. Every plan that passes through here, in either
/// direction, is checked by find_fault().
namespace gradplan::plan {

constexpr uint32_t kFormatVersion = 2;

/// Equal plans give equal bytes. Throws InternalError if the plan is malformed.
std::vector<std::byte> serialize(const Plan& plan);

/// Throws UserError for foreign, truncated, damaged or malformed bytes, and for a newer format.
Plan deserialize(std::span<const std::byte> bytes);

/// Writes atomically: the path never holds part of a plan.
void save(const Plan& plan, const std::string& path);

/// The initial state stays in the file, which is mapped for as long as the plan lives.
Plan load(const std::string& path);

}  // namespace gradplan::plan

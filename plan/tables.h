#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/plan.h"

namespace gradplan::plan {

/// Everything but the constants and the code, as the FlatBuffer that plan.fbs describes.
std::vector<std::byte> encode_tables(const Plan& plan);

/// Nothing if the bytes are not such a FlatBuffer. The result still needs find_fault().
std::optional<Plan> decode_tables(std::span<const std::byte> bytes);

}  // namespace gradplan::plan

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "support/tensor_type.h"

namespace gradplan {

/// The message of a condition on data that does not hold. Its "{}" becomes the bad element, which is the low
/// bytes of `bits` read as a `dtype`, and then `place`. A boolean tells nothing, so then `place` just
/// follows.
std::string describe_failed_condition(std::string message, DType dtype, int64_t bits, std::string_view place);

}  // namespace gradplan

#include "support/failed_condition.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

namespace gradplan {
namespace {

/// A NaN's sign differs between targets.
std::string text_of(auto real) { return std::isnan(real) ? "nan" : fmt::to_string(real); }

std::string text_of_element(DType dtype, int64_t bits) {
  if (dtype == DType::f64) return text_of(std::bit_cast<double>(bits));
  if (dtype == DType::f32) return text_of(std::bit_cast<float>(static_cast<int32_t>(bits)));
  return fmt::to_string(dtype == DType::i32 ? static_cast<int32_t>(bits) : bits);
}

}  // namespace

std::string describe_failed_condition(std::string message, DType dtype, int64_t bits,
                                      std::string_view place) {
  const size_t slot = message.rfind("{}");
  if (dtype == DType::boolean || slot == std::string::npos) return message.append(place);
  return message.replace(slot, 2, text_of_element(dtype, bits).append(place));
}

}  // namespace gradplan

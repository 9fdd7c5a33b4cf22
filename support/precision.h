#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace gradplan {

/// The form in which a product reads its operands. Its sums stay f32.
enum class Precision : uint8_t { f32, tf32, bf16, f16 };

/// Those that f32 operands may be rounded to. f16 lacks their range, so only f16 operands have it.
inline constexpr std::array<std::string_view, 3> kPrecisionNames{"f32", "tf32", "bf16"};

inline std::string_view to_string(Precision precision) {
  return precision == Precision::f16 ? "f16" : kPrecisionNames.at(static_cast<size_t>(precision));
}

inline std::optional<Precision> parse_precision(std::string_view name) {
  const auto* const found = std::ranges::find(kPrecisionNames, name);
  if (found == kPrecisionNames.end()) return std::nullopt;
  return static_cast<Precision>(found - kPrecisionNames.begin());
}

/// How far a target may round f32 operands. As in PyTorch, convolutions have a setting of their own.
struct Precisions {
  Precisions(Precision both = Precision::f32) : Precisions(both, both) {}
  Precisions(Precision of_products, Precision of_convolutions)
      : products(of_products), convolutions(of_convolutions) {}

  Precision of(bool is_convolution) const { return is_convolution ? convolutions : products; }

  Precision products;  ///< And attention.
  Precision convolutions;
};

}  // namespace gradplan

#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace gradplan {

/// A decimal number that fills the text and fits the type.
template <class T>
std::optional<T> parse_number(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

}  // namespace gradplan

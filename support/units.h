#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace gradplan {

/// "512 B", "1.50 MiB"
std::string format_bytes(int64_t bytes);

/// The bytes in "4096", "512 KiB", "1.5GB" or "2G". K, M, G and T alone count in powers of 1024.
std::optional<int64_t> parse_bytes(std::string_view text);

/// "950", "12.3 k", "4.56 G"
std::string format_quantity(double value);

/// "1 step", "3 steps"
std::string counted(int64_t count, std::string_view noun);

}  // namespace gradplan

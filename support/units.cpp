#include "support/units.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>

#include "support/parse_number.h"

namespace gradplan {
namespace {

/// Three significant digits, in the largest unit that leaves a whole part.
std::string scaled(double value, double base, const std::array<std::string_view, 6>& units) {
  size_t unit = 0;
  for (; value >= base && unit + 1 < units.size(); ++unit) value /= base;
  if (value > 0 && value < 1) return fmt::format("{:.2g}", value);
  int decimals = 0;
  if ((unit > 0 || value != std::floor(value)) && value < 100) decimals = value < 10 ? 2 : 1;
  return fmt::format("{:.{}f}{}", value, decimals, units[unit]);
}

}  // namespace

std::string format_bytes(int64_t bytes) {
  return scaled(static_cast<double>(bytes), 1024, {" B", " KiB", " MiB", " GiB", " TiB", " PiB"});
}

std::optional<int64_t> parse_bytes(std::string_view text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  std::optional<double> bytes = parse_number<double>(text.substr(0, digits));
  std::string unit;
  for (const char c : text.substr(digits)) {
    if (c != ' ') unit += static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  }
  if (bytes && !unit.empty() && unit != "B") {
    const size_t power = std::string_view("KMGT").find(unit[0]);
    const std::string rest = unit.substr(1);
    if (power == std::string_view::npos || (!rest.empty() && rest != "B" && rest != "IB"))
      return std::nullopt;
    *bytes *= std::pow(rest == "B" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
  }
  if (!bytes || *bytes >= 0x1p63) return std::nullopt;
  return std::llround(*bytes);  // 4.1 * 1e6 is just below 4100000.
}

std::string format_quantity(double value) { return scaled(value, 1000, {"", " k", " M", " G", " T", " P"}); }

std::string counted(int64_t count, std::string_view noun) {
  if (count == 1) return fmt::format("1 {}", noun);
  return fmt::format("{} {}{}", count, noun, noun.ends_with("tch") || noun.ends_with("nch") ? "es" : "s");
}

}  // namespace gradplan

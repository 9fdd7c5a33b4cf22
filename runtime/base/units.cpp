#include "runtime/base/units.h"

#include <fmt/core.h>

#include <array>

namespace gradplan {
namespace {

/// Three significant digits, in the largest unit that leaves a whole part.
std::string scaled(double value, double base, const std::array<std::string_view, 6>& units) {
  size_t unit = 0;
  for (; value >= base && unit + 1 < units.size(); ++unit) value /= base;
  int decimals = 0;
  if (unit > 0 && value < 100) decimals = value < 10 ? 2 : 1;
  return fmt::format("{:.{}f}{}", value, decimals, units[unit]);
}

}  // namespace

std::string format_bytes(int64_t bytes) {
  return scaled(static_cast<double>(bytes), 1024, {" B", " KiB", " MiB", " GiB", " TiB", " PiB"});
}

std::string format_quantity(double value) { return scaled(value, 1000, {"", " k", " M", " G", " T", " P"}); }

std::string counted(int64_t count, std::string_view noun) {
  if (count == 1) return fmt::format("1 {}", noun);
  return fmt::format("{} {}{}", count, noun, noun.ends_with("tch") || noun.ends_with("nch") ? "es" : "s");
}

}  // namespace gradplan

#include "simulator/driver/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

namespace gradplan::simulator {
namespace {

template <class T>
void read_setting(const char* name, T& value) {
  const char* found = std::getenv(name);
  if (found == nullptr) return;
  const std::string_view text = found;
  const auto result = std::from_chars(text.begin(), text.end(), value);
  if (result.ec != std::errc{} || result.ptr != text.end() || text.starts_with('-')) {
    throw std::invalid_argument(fmt::format("{} must be a whole number, not '{}'", name, text));
  }
}

Flaw read_flaw() {
  constexpr std::array<std::string_view, 8> kNames{"none",      "refuses", "fails",        "wrong",
                                                   "imprecise", "idle",    "uncapturable", "crashes"};
  const char* name = std::getenv("GRADPLAN_SIMULATOR_LIBRARY_FLAW");
  const auto* found = std::ranges::find(kNames, name != nullptr ? name : "none");
  if (found == kNames.end()) {
    throw std::invalid_argument(
        fmt::format("GRADPLAN_SIMULATOR_LIBRARY_FLAW must be one of {}", fmt::join(kNames, ", ")));
  }
  return static_cast<Flaw>(found - kNames.begin());
}

}  // namespace

Settings Settings::current() {
  Settings settings;
  read_setting("GRADPLAN_SIMULATOR_DEVICES", settings.device_count);
  read_setting("GRADPLAN_SIMULATOR_SM", settings.compute_capability);
  read_setting("GRADPLAN_SIMULATOR_MEMORY", settings.memory_bytes);
  read_setting("GRADPLAN_SIMULATOR_DRIVER_VERSION", settings.driver_version);
  read_setting("GRADPLAN_SIMULATOR_SEED", settings.seed);
  int algorithms = 1;
  read_setting("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS", algorithms);
  settings.has_cublaslt_algorithms = algorithms != 0;
  settings.flaw = read_flaw();
  return settings;
}

// CUDA 11.x brought PTX 7.x, 12.x brought 8.x and 13.x brought 9.x, except that 12.6 added none.
int Settings::max_ptx_version() const {
  const int major = driver_version / 1000;
  const int minor = driver_version % 1000 / 10;
  return 10 * (major - 4) + (major == 12 && minor >= 6 ? minor - 1 : minor);
}

uint64_t Settings::max_shared_bytes() const {
  return uint64_t{1024} * (compute_capability == 80 ? 163 : compute_capability == 90 ? 227 : 99);
}

}  // namespace gradplan::simulator

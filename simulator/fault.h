#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace gradplan::simulator {

enum class FaultKind : uint8_t {
  invalid_ptx,
  out_of_bounds,
  forbidden_access,
  misaligned,
  uninitialised,
  race,
  divergence,
  trap,
  api_misuse,
};

/// A bug in the program under simulation. A real GPU lets many of these pass, or fails only now and then.
class Fault : public std::runtime_error {
 public:
  /// what() is the kind's name, a colon and the message.
  Fault(FaultKind kind, const std::string& message);

  FaultKind kind() const { return kind_; }

 private:
  FaultKind kind_;
};

template <class... Args>
[[noreturn]] void fault(FaultKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Fault(kind, fmt::format(format, std::forward<Args>(args)...));
}

/// Writes to standard error and to the file in GRADPLAN_SIMULATOR_FAULT_LOG, where tools/simulate finds the
/// fault even if the program ignores the error code.
void report_fault(const std::string& message);

}  // namespace gradplan::simulator

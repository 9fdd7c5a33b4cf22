#pragma once

#include <fmt/core.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

namespace gradplan {

/// A place in the user's source. Any part may be absent.
struct Location {
  std::string file;
  int line = 0;
  std::string node;  ///< What the user calls the thing at that line.

  bool operator==(const Location&) const = default;
};

/// "model.json:7: node 'c1'", without the absent parts.
std::string to_string(const Location& location);

/// The user's fault: a bad model, plan, data file or budget. Programs exit with status 1.
class UserError : public std::runtime_error {
 public:
  explicit UserError(const std::string& message) : std::runtime_error(message) {}
  UserError(const Location& location, const std::string& message);
};

/// Our fault. Programs exit with status 70.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

template <class... Args>
[[noreturn]] void user_error(fmt::format_string<Args...> format, Args&&... args) {
  throw UserError(fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void user_error(const Location& location, fmt::format_string<Args...> format, Args&&... args) {
  throw UserError(location, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void internal_error(fmt::format_string<Args...> format, Args&&... args) {
  throw InternalError(fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void user_check(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) user_error(format, std::forward<Args>(args)...);
}

template <class... Args>
void user_check(bool condition, const Location& location, fmt::format_string<Args...> format,
                Args&&... args) {
  if (!condition) user_error(location, format, std::forward<Args>(args)...);
}

template <class... Args>
void internal_check(bool condition, fmt::format_string<Args...> format, Args&&... args) {
  if (!condition) internal_error(format, std::forward<Args>(args)...);
}

/// Prints a mistake on the command line, and gives the exit status for it.
int usage_error(const char* program, const char* message);

/// Runs a program's body. Turns an exception into one message on standard error and the documented exit
/// status.
int run_program(const char* program, const std::function<int()>& body) noexcept;

}  // namespace gradplan

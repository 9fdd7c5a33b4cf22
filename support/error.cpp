#include "support/error.h"

#include "support/module_name.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <new>
#include <tuple>

namespace gradplan {
namespace {

constexpr int kUserErrorStatus = 1;
constexpr int kUsageStatus = 2;
constexpr int kInternalErrorStatus = 70;

/// Messages quote the user's files. A NUL would cut one short, and an escape code would reach the terminal.
std::string printable(std::string_view text, bool keeps_lines) {
  std::string result;
  for (const char c : text) {
    const bool is_plain = static_cast<unsigned char>(c) >= ' ' || (c == '\n' && keeps_lines);
    result += is_plain ? std::string(1, c) : fmt::format("\\x{:02x}", static_cast<int>(c));
  }
  return result;
}

std::string located(const Location& location, const std::string& message) {
  const std::string place = printable(to_string(location), false);
  return (place.empty() ? "" : place + ": ") + printable(message, true);
}

/// Reading a mapped file raises SIGBUS if the file has shrunk, or if its disk fails.
void exit_on_lost_file(const char* program) {
  static const char* name = nullptr;
  name = program;
  std::signal(SIGBUS, [](int) {
    for (const char* text : {name, ": error: a file that is in use was cut short or became unreadable\n"})
      std::ignore = write(STDERR_FILENO, text, std::strlen(text));
    _exit(kUserErrorStatus);
  });
}

}  // namespace

std::string to_string(const Location& location) {
  std::string text = location.file;
  if (location.line > 0) text += fmt::format("{}{}", text.empty() ? "line " : ":", location.line);
  if (!location.node.empty() && module_of(location).empty())
    text += fmt::format("{}node '{}'", text.empty() ? "" : ": ", location.node);
  return text;
}

UserError::UserError(const Location& location, const std::string& message)
    : std::runtime_error(located(location, message)) {}

int usage_error(const char* program, const char* message) {
  std::fprintf(stderr, "%s: error: %s\nRun `%s --help` for the options.\n", program, message, program);
  return kUsageStatus;
}

int run_program(const char* program, const std::function<int()>& body) noexcept {
  // A closed pipe or a limit on file size must fail the write, not kill the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  exit_on_lost_file(program);
  try {
    return body();
  } catch (const UserError& error) {
    std::fprintf(stderr, "%s: error: %s\n", program, printable(error.what(), true).c_str());
    return kUserErrorStatus;
  } catch (const std::bad_alloc&) {
    std::fprintf(stderr, "%s: error: out of memory\n", program);
    return kUserErrorStatus;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: internal error: %s\nThis is a bug in gradplan; please report it.\n", program,
                 error.what());
    return kInternalErrorStatus;
  }
}

}  // namespace gradplan

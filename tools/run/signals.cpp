#include "tools/run/signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <string_view>

namespace gradplan::run {
namespace {

std::atomic<bool> deferring = false;
std::atomic<bool> requested = false;

[[noreturn]] void exit_with(std::string_view message) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, message.data(), message.size());
  _exit(1);
}

// A repeat does not force the exit: `timeout` and job schedulers send the signal twice.
void on_stop(int /*signal*/) {
  if (!deferring) exit_with("gradplan-run: error: interrupted before the first step\n");
  requested = true;
}

void on_bus_error(int /*signal*/) {
  exit_with("\ngradplan-run: error: an input file was shortened or became unreadable while in use\n");
}

}  // namespace

void install_signal_handlers() {
  std::signal(SIGINT, on_stop);
  std::signal(SIGTERM, on_stop);
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) std::signal(SIGHUP, on_stop);  // nohup ignores it.
  std::signal(SIGBUS, on_bus_error);
  std::signal(SIGXFSZ, SIG_IGN);  // The write fails instead.
}

void defer_stop_signals() { deferring = true; }

bool stop_requested() { return requested; }

}  // namespace gradplan::run

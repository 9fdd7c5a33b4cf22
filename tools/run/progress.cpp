#include "tools/run/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "support/units.h"

namespace gradplan::run {
namespace {

using namespace std::chrono_literals;

constexpr auto kRedrawInterval = 100ms;
constexpr auto kShortestLineInterval = 2s;
constexpr auto kLongestLineInterval = 60s;
constexpr int64_t kMinBarWidth = 5;
constexpr int64_t kMaxBarWidth = 30;
/// The widest that the loss, the rate and the time get. Sizing the bar by this keeps it from jittering.
constexpr std::string_view kWidestFigures = "  loss 0.001234  12.3 k examples/s  1:00:00 left";

bool is_silent = false;

void print(const std::string& text) {
  if (!is_silent) std::fputs(text.c_str(), stderr);
}

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool terminal_takes_utf8() {
  for (const char* name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    const std::string_view locale = environment(name);
    if (!locale.empty()) return locale.ends_with("UTF-8") || locale.ends_with("utf8");
  }
  return false;
}

int64_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string clock_text(double seconds) {
  const auto whole = static_cast<int64_t>(std::min(std::ceil(seconds), 1e15));
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

void note(const std::string& message) { print("gradplan-run: note: " + message + "\n"); }

void silence_notes() { is_silent = true; }

Progress::Progress(std::string entry, int64_t first_step, int64_t last_step)
    : entry_(std::move(entry)),
      first_step_(first_step),
      last_step_(last_step),
      step_(first_step),
      on_terminal_(isatty(STDERR_FILENO) != 0 && environment("TERM") != "dumb"),
      next_show_(start_ + (on_terminal_ ? kRedrawInterval : kShortestLineInterval)) {}

void Progress::advance(int64_t examples, std::optional<double> loss) {
  ++step_;
  examples_ += examples;
  loss_ = loss;
  const Clock::time_point now = Clock::now();
  if (now < next_show_ || step_ == last_step_) return;
  show(now, false);
  next_show_ = now + (on_terminal_ ? kRedrawInterval
                                   : std::clamp<Clock::duration>((now - start_) / 8, kShortestLineInterval,
                                                                 kLongestLineInterval));
}

void Progress::erase() {
  if (drawn_) print("\r\x1b[K");
  drawn_ = false;
}

void Progress::finish() {
  if (step_ > first_step_) show(Clock::now(), true);
}

void Progress::show(Clock::time_point now, bool last) {
  const double elapsed = std::chrono::duration<double>(now - start_).count();
  std::string figures = fmt::format("step {}/{}", step_, last_step_);
  if (loss_) figures += fmt::format("  loss {:#.4g}", *loss_);
  figures += fmt::format("  {} examples/s  ", format_quantity(static_cast<double>(examples_) / elapsed));
  if (last) {
    figures += elapsed < 60 ? fmt::format("in {:.2f} s", elapsed) : "in " + clock_text(elapsed);
  } else {
    const double per_step = elapsed / static_cast<double>(step_ - first_step_);
    figures += clock_text(per_step * static_cast<double>(last_step_ - step_)) + " left";
  }
  if (on_terminal_) {
    print("\r" + with_bar(figures) + "\x1b[K" + (last ? "\n" : ""));
    drawn_ = !last;
  } else {
    print(entry_ + ": " + figures + "\n");
  }
}

/// Never as wide as the terminal: a line that wraps cannot be redrawn.
std::string Progress::with_bar(const std::string& figures) const {
  const int64_t room = terminal_width() - 1;
  const auto text_width = static_cast<int64_t>(
      entry_.size() + 2 +
      std::max(figures.size(), fmt::formatted_size("step {0}/{0}{1}", last_step_, kWidestFigures)));
  const int64_t width = std::min(room - text_width, kMaxBarWidth);
  if (width < kMinBarWidth) return figures.substr(0, room);

  const double done =
      static_cast<double>(step_ - first_step_) / static_cast<double>(last_step_ - first_step_);
  const auto filled = static_cast<int64_t>(done * static_cast<double>(width));
  const bool utf8 = terminal_takes_utf8();
  std::string line = entry_ + " ";
  for (int64_t cell = 0; cell < width; ++cell)
    line += cell < filled ? (utf8 ? "█" : "#") : (utf8 ? "░" : "-");
  return line + " " + figures;
}

}  // namespace gradplan::run

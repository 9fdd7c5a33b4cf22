#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

/// All that a run says on standard error. A failure to write there never stops it.
namespace gradplan::run {

/// Prints "gradplan-run: note: ...".
void note(const std::string& message);

/// From now on, notes and progress print nothing.
void silence_notes();

/// A bar on a terminal; elsewhere plain lines, which grow rarer as the run goes on.
class Progress {
 public:
  /// The run takes the step count from `first_step` to `last_step`.
  Progress(std::string entry, int64_t first_step, int64_t last_step);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  /// Erases an unfinished bar, to make room for the error that follows.
  ~Progress() { erase(); }

  /// Counts one step. Cheap unless a redraw is due.
  void advance(int64_t examples, std::optional<double> loss);
  /// Leaves one last line, with the time taken.
  void finish();

 private:
  using Clock = std::chrono::steady_clock;

  void erase();
  void show(Clock::time_point now, bool last);
  std::string with_bar(const std::string& figures) const;

  std::string entry_;
  int64_t first_step_;
  int64_t last_step_;
  int64_t step_;
  int64_t examples_ = 0;
  std::optional<double> loss_;
  bool on_terminal_;
  bool drawn_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_show_;
};

}  // namespace gradplan::run

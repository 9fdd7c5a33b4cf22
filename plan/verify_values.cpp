#include <algorithm>
#include <map>

#include "plan/verify.h"
#include "support/strides.h"

namespace gradplan::plan {
namespace {

/// A union of byte ranges.
class ByteSet {
 public:
  void insert(int64_t begin, int64_t end) {
    auto next = begins_.lower_bound(begin);
    for (; next != begins_.end() && next->second <= end; next = begins_.erase(next)) {
      begin = std::min(begin, next->second);
      end = std::max(end, next->first);
    }
    begins_[end] = begin;
  }

  /// The first byte from `begin` on that the set lacks.
  int64_t first_missing(int64_t begin) const {
    const auto range = begins_.upper_bound(begin);
    return range != begins_.end() && range->second <= begin ? range->first : begin;
  }

 private:
  std::map<int64_t, int64_t> begins_;  ///< Where each range begins, by its end. No two touch.
};

/// Follows the launches in their listed order, which is that of each loop's first trip.
class ValueChecker {
 public:
  explicit ValueChecker(const Variant& variant)
      : variant_(variant), nest_(variant), histories_(variant.buffers.size()) {
    for (int64_t launch = 0; launch < std::ssize(variant.launches); ++launch) {
      for (const Argument& argument : variant.launches[launch].arguments) {
        std::vector<int64_t>& writers = histories_[argument.buffer].writers;
        if (argument.access != Access::read && (writers.empty() || writers.back() != launch))
          writers.push_back(launch);
      }
    }
    for (size_t index = 0; index < histories_.size(); ++index) {
      const Buffer& buffer = variant.buffers[index];
      if (buffer.space == Space::state || buffer.space == Space::input || buffer.space == Space::constant)
        histories_[index].written.insert(0, buffer.bytes);
    }
  }

  void check_launch(int64_t launch) {
    const std::vector<Argument>& arguments = variant_.launches[launch].arguments;
    for (const Argument& argument : arguments) {
      check_bounds(launch, argument);
      if (argument.access != Access::write) check_written(launch, argument);
      check_version(launch, argument);
    }
    for (const Argument& argument : arguments) {
      if (argument.access != Access::read)
        histories_[argument.buffer].written.insert(argument.begin, argument.end);
    }
  }

  void check_results() const {
    std::vector<int64_t> output_bytes(variant_.outputs.size());
    std::vector<int64_t> status_bytes(variant_.pauses.size() + 1);
    for (size_t index = 0; index < histories_.size(); ++index) {
      const Buffer& buffer = variant_.buffers[index];
      if (buffer.space == Space::output)
        output_bytes[buffer.slot] = histories_[index].written.first_missing(0);
      if (buffer.space == Space::status)
        status_bytes[buffer.slot] = histories_[index].written.first_missing(0);
    }
    for (size_t slot = 0; slot < output_bytes.size(); ++slot) {
      const Slot& output = variant_.outputs[slot];
      user_check(output_bytes[slot] == spanned_bytes(output.type, output.strides),
                 "no launch writes byte {} of the output '{}'", output_bytes[slot], output.name);
    }
    user_check(variant_.checks.empty() || status_bytes[0] == sizeof(Status),
               "no launch writes byte {} of the status", status_bytes[0]);
    for (size_t pause = 1; pause < status_bytes.size(); ++pause) {
      user_check(variant_.pauses[pause - 1].checks == 0 || status_bytes[pause] == sizeof(Status),
                 "no launch writes byte {} of the status of pause {}", status_bytes[pause], pause);
    }
  }

 private:
  struct History {
    std::vector<int64_t> writers;  ///< All of them, in order.
    ByteSet written;               ///< So far.
  };

  template <class... Args>
  [[noreturn]] void fail(int64_t launch, const Argument& argument, fmt::format_string<Args...> format,
                         Args&&... args) const {
    user_error(
        "{} {} {}{}", launch_name(variant_, launch), argument.access == Access::write ? "writes" : "reads",
        buffer_name(variant_.buffers[argument.buffer]), fmt::format(format, std::forward<Args>(args)...));
  }

  void check_bounds(int64_t launch, const Argument& argument) const {
    const int64_t bytes = variant_.buffers[argument.buffer].bytes;
    if (argument.begin < 0 || argument.begin >= argument.end || argument.end > bytes)
      fail(launch, argument, " out of bounds: bytes {} up to {} of its {}", argument.begin, argument.end,
           bytes);
  }

  void check_written(int64_t launch, const Argument& argument) const {
    const int64_t missing = histories_[argument.buffer].written.first_missing(argument.begin);
    if (missing < argument.end) fail(launch, argument, " before its byte {} is written", missing);
  }

  void check_version(int64_t launch, const Argument& argument) const {
    const std::vector<int64_t>& writers = histories_[argument.buffer].writers;
    const int64_t version = std::ranges::lower_bound(writers, launch) - writers.begin();
    if (argument.version >= 0 && argument.version < version) {
      fail(launch, argument, " too late: {} has replaced the value meant",
           launch_name(variant_, writers[argument.version]));
    }
    if (argument.version != version)
      fail(launch, argument, " too early: it means version {}, and finds version {}", argument.version,
           version);

    if (argument.access == Access::write || version == std::ssize(writers)) return;
    // A loop that was entered since the last write must not hold the next one, unless that is the point.
    const Loop* loop = nest_.between(launch, version == 0 ? -1 : writers[version - 1]);
    if (loop != nullptr && writers[version] < loop->end && !variant_.buffers[argument.buffer].is_carried) {
      fail(launch, argument,
           " on every trip of a loop, but {} replaces it in the first, and it is not carried",
           launch_name(variant_, writers[version]));
    }
  }

  const Variant& variant_;
  LoopNest nest_;
  std::vector<History> histories_;
};

}  // namespace

void verify_values(const Variant& variant) {
  ValueChecker checker(variant);
  for (int64_t launch = 0; launch < std::ssize(variant.launches); ++launch) checker.check_launch(launch);
  checker.check_results();
}

}  // namespace gradplan::plan

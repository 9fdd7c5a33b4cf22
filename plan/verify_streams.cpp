#include <algorithm>
#include <map>

#include "plan/verify.h"

namespace gradplan::plan {
namespace {

constexpr int64_t kNoLaunch = -1;

/// A launch on each stream, or kNoLaunch.
using Frontier = std::vector<int64_t>;

/// Vector clocks over the listed order. One trip stands for all, since trips do not overlap.
class RaceChecker {
 public:
  RaceChecker(const Variant& variant, int64_t streams)
      : variant_(variant),
        latest_(streams, kNoLaunch),
        uses_(variant.buffers.size(), {kNoLaunch, Frontier(streams, kNoLaunch)}) {}

  void check_launch(int64_t index) {
    const Launch& launch = variant_.launches[index];
    advance_clock(index);
    for (const Argument& argument : launch.arguments) {
      Uses& uses = uses_[argument.buffer];
      if (argument.access == Access::read) {
        check_after(uses.writer, argument.buffer, index, argument);
      } else {
        if (uses.writer == kNoLaunch && variant_.buffers[argument.buffer].space == Space::arena)
          take_bytes(index, argument);
        check_after_all(argument.buffer, index, argument);
        uses.writer = index;
      }
      uses.users[launch.stream] = index;
    }
  }

 private:
  struct Uses {
    int64_t writer;  ///< The latest.
    Frontier users;
  };

  /// Arena bytes from `begin` on that `buffer` was the last to have.
  struct Holding {
    int64_t begin;
    int64_t buffer;
  };

  void advance_clock(int64_t index) {
    const Launch& launch = variant_.launches[index];
    const int64_t previous = latest_[launch.stream];
    Frontier clock = previous == kNoLaunch ? Frontier(latest_.size(), kNoLaunch) : clocks_[previous];
    for (const int64_t awaited : launch.waits) {
      for (size_t stream = 0; stream < clock.size(); ++stream)
        clock[stream] = std::max(clock[stream], clocks_[awaited][stream]);
    }
    clock[launch.stream] = latest_[launch.stream] = index;
    clocks_.push_back(std::move(clock));
  }

  /// A buffer's first write must follow every use of its bytes' last holders. Those followed the ones before.
  void take_bytes(int64_t index, const Argument& argument) {
    const int64_t begin = variant_.buffers[argument.buffer].offset;
    const int64_t end = begin + variant_.buffers[argument.buffer].bytes;
    for (auto next = holdings_.upper_bound(begin); next != holdings_.end() && next->second.begin < end;) {
      const Holding old = next->second;
      check_after_all(old.buffer, index, argument);
      if (old.begin < begin) holdings_[begin] = old;
      if (next->first > end) {
        next->second.begin = end;
        break;
      }
      next = holdings_.erase(next);
    }
    holdings_[end] = {begin, argument.buffer};
  }

  void check_after_all(int64_t buffer, int64_t index, const Argument& argument) const {
    for (const int64_t user : uses_[buffer].users) check_after(user, buffer, index, argument);
  }

  void check_after(int64_t earlier, int64_t its_buffer, int64_t index, const Argument& argument) const {
    if (earlier == kNoLaunch) return;
    const int64_t its_stream = variant_.launches[earlier].stream;
    if (clocks_[index][its_stream] >= earlier) return;
    user_error(
        "{} on stream {} {} {} without waiting for {} on stream {}, which {} {}",
        launch_name(variant_, index), variant_.launches[index].stream,
        argument.access == Access::read ? "reads" : "writes", buffer_name(variant_.buffers[argument.buffer]),
        launch_name(variant_, earlier), its_stream, uses_[its_buffer].writer == earlier ? "writes" : "reads",
        its_buffer == argument.buffer ? "it"
                                      : buffer_name(variant_.buffers[its_buffer]) + " in the same bytes");
  }

  const Variant& variant_;
  Frontier latest_;
  std::vector<Frontier> clocks_;  ///< For each launch so far: itself, and the latest ones that it follows.
  std::vector<Uses> uses_;        ///< For each buffer.
  std::map<int64_t, Holding> holdings_;  ///< Keyed by where their bytes end.
};

}  // namespace

void verify_streams(const Variant& variant) {
  int64_t streams = 1;
  for (const Launch& launch : variant.launches) streams = std::max(streams, launch.stream + 1);
  RaceChecker checker(variant, streams);
  for (int64_t launch = 0; launch < std::ssize(variant.launches); ++launch) checker.check_launch(launch);
}

}  // namespace gradplan::plan

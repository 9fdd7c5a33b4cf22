#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "simulator/driver/handles.h"

namespace gradplan::simulator {

struct Stream;

/// For each stream, by its number, how much of its work is sure to have ended.
using Clock = std::map<uintptr_t, uint64_t>;

/// The work that a stream held at some moment, with all that it follows.
struct Marker {
  static Marker end_of(const std::shared_ptr<Stream>& stream);
  bool has_run() const;

  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
  Clock clock;
};

/// Work that starts in order. The Scheduler fills it and runs it.
struct Stream {
  using Work = std::function<void()>;

  struct Queued {
    Work work;
    std::vector<Marker> after;
  };

  /// How much work it has ever been given.
  uint64_t end() const { return started + queue.size(); }

  bool is_blocking = false;  ///< Ordered with stream 0.
  uintptr_t number = new_handle_number();
  std::deque<Queued> queue;
  uint64_t started = 0;
  uint64_t polled = 0;
  Clock clock;  ///< Of its end.
};

inline Marker Marker::end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->end(), stream->clock};
}

inline bool Marker::has_run() const { return stream->started >= position; }

}  // namespace gradplan::simulator

#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

namespace gradplan::simulator {

/// A queue of work that runs as late as CUDA allows: only when the host, or another stream's running work,
/// waits for it. A missing wait therefore shows every time.
class Stream {
 public:
  using Work = std::function<void()>;

  explicit Stream(bool blocking) : blocking_(blocking) {}

  /// Whether it is ordered with stream 0.
  bool blocking() const { return blocking_; }

  void push(Work work) { queue_.push_back(std::move(work)); }

  /// How much work has ever been pushed.
  uint64_t end() const { return started_ + queue_.size(); }
  bool has_reached(uint64_t position) const { return started_ >= position; }
  void run_until(uint64_t position);

  /// For the Query calls. Says no the first time that it is asked about unfinished work, then does the work.
  bool poll(uint64_t position);

 private:
  bool blocking_;
  std::deque<Work> queue_;
  uint64_t started_ = 0;
  uint64_t polled_ = 0;
};

/// The work that a stream held at some moment.
struct Marker {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;

  static Marker end_of(const std::shared_ptr<Stream>& stream) { return {stream, stream->end()}; }
  void wait() const { stream->run_until(position); }
};

}  // namespace gradplan::simulator

#pragma once

#include <optional>
#include <set>
#include <thread>

#include "simulator/driver/footprint.h"
#include "simulator/driver/stream.h"

namespace gradplan::simulator {

/// Work with its footprint, or else an event's external record or wait.
struct Node {
  Stream::Work work;
  Footprint footprint;
  CUevent records = nullptr;
  CUevent awaits = nullptr;
  size_t lane = 0;  ///< Nodes that were captured from one stream have one lane.
  std::set<size_t> after;
};

struct Graph {
  std::vector<Node> nodes;  ///< Each after those that it follows.
  size_t lanes = 0;
  bool is_stale = false;  ///< Something that it uses has been freed.
};

/// A graph that can be launched. Its lanes run as streams.
struct GraphInstance {
  Graph graph;
  std::vector<std::shared_ptr<Stream>> lanes;
  std::optional<Marker> latest_launch;
};

/// A graph in the making.
class Capture {
 public:
  Capture(const Stream& origin, CUstreamCaptureMode its_mode);

  bool holds(const Stream& stream) const { return members_.contains(stream.number); }
  bool began_on(const Stream& stream) const { return stream.number == origin_; }
  bool holds_blocking_stream() const;

  void add(const Stream& stream, Node node);
  /// What the stream's next node would follow.
  const std::set<size_t>& tail_of(const Stream& stream) { return member(stream).tail; }
  /// Brings the stream into the capture, if it is not there yet.
  void follow(const Stream& stream, const std::set<size_t>& nodes);

  /// Throws a Misuse, after which the capture can only be ended.
  [[noreturn]] void spoil(CUresult code, const std::string& message);
  /// Throws unless the capture is sound, and every stream has joined the first.
  Graph finish() &&;

  CUstreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();

 private:
  struct Member {
    size_t lane = 0;
    bool is_blocking = false;
    std::set<size_t> tail;
  };

  Member& member(const Stream& stream);
  void check_sound() const;

  uintptr_t origin_;
  std::map<uintptr_t, Member> members_;
  std::vector<Node> nodes_;
  bool is_spoiled_ = false;
};

}  // namespace gradplan::simulator

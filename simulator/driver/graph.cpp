#include "simulator/driver/graph.h"

#include <algorithm>

namespace gradplan::simulator {

Capture::Capture(const Stream& origin, CUstreamCaptureMode its_mode)
    : mode(its_mode), origin_(origin.number) {
  member(origin);
}

bool Capture::holds_blocking_stream() const {
  return std::ranges::any_of(members_, [](const auto& entry) { return entry.second.is_blocking; });
}

Capture::Member& Capture::member(const Stream& stream) {
  check_sound();
  return members_.try_emplace(stream.number, Member{members_.size(), stream.is_blocking}).first->second;
}

void Capture::check_sound() const {
  if (is_spoiled_) throw Refusal(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

void Capture::add(const Stream& stream, Node node) {
  Member& from = member(stream);
  node.lane = from.lane;
  node.after = std::exchange(from.tail, {nodes_.size()});
  nodes_.push_back(std::move(node));
}

void Capture::follow(const Stream& stream, const std::set<size_t>& nodes) {
  member(stream).tail.insert(nodes.begin(), nodes.end());
}

void Capture::spoil(CUresult code, const std::string& message) {
  is_spoiled_ = true;
  throw Misuse(code, message);
}

Graph Capture::finish() && {
  check_sound();
  std::vector<bool> is_joined(nodes_.size());
  for (const size_t node : members_.at(origin_).tail) is_joined[node] = true;
  for (size_t node = nodes_.size(); node-- > 0;) {
    require(is_joined[node], CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            "a stream has not joined the one that began the capture");
    for (const size_t before : nodes_[node].after) is_joined[before] = true;
  }
  return {std::move(nodes_), members_.size()};
}

}  // namespace gradplan::simulator

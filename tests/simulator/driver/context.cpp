#include "tests/simulator/driver/context.h"

#include <algorithm>

namespace gradplan::simulator {

Context::Context(CUdevice ordinal) : device(ordinal), default_stream_(std::make_shared<Stream>(true)) {}

CUstream Context::create_stream(bool blocking) { return streams_.add(std::make_shared<Stream>(blocking)); }

const std::shared_ptr<Stream>& Context::ordered_stream(CUstream handle) {
  const bool is_default = handle == nullptr || handle == CU_STREAM_LEGACY;
  const std::shared_ptr<Stream>& stream = is_default ? default_stream_ : streams_[handle];
  for (const std::shared_ptr<Stream>& other : busy_streams_) {
    const bool ordered = stream->blocking() && other->blocking() && is_default != (other == default_stream_);
    if (ordered && !other->has_reached(other->end()))
      stream->push([marker = Marker::end_of(other)] { marker.wait(); });
  }
  if (std::ranges::find(busy_streams_, stream) == busy_streams_.end()) busy_streams_.push_back(stream);
  return stream;
}

Marker Context::enqueue(CUstream handle, Stream::Work work) {
  const std::shared_ptr<Stream>& stream = ordered_stream(handle);
  stream->push([this, queued = std::move(work)] {
    ++work_done;
    queued();
  });
  return Marker::end_of(stream);
}

Marker Context::end_of(CUstream handle) { return Marker::end_of(ordered_stream(handle)); }

// The newest stream goes first, against the order that a program with a missing wait most likely hopes for.
void Context::synchronize() {
  while (!busy_streams_.empty()) {
    Marker::end_of(busy_streams_.back()).wait();
    busy_streams_.pop_back();
  }
}

}  // namespace gradplan::simulator

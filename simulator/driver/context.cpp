#include "simulator/driver/context.h"

#include <algorithm>

namespace gradplan::simulator {

Context::Context(CUdevice ordinal) : device(ordinal), default_stream_(std::make_shared<Stream>(true)) {}

CUstream Context::create_stream(bool blocking) { return streams_.add(std::make_shared<Stream>(blocking)); }

void Context::destroy_stream(CUstream handle) {
  if (const auto capture = capture_of(handle))
    capture->spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
  streams_.remove(handle);
}

const std::shared_ptr<Stream>& Context::stream_of(CUstream handle) {
  return handle == nullptr || handle == CU_STREAM_LEGACY ? default_stream_ : streams_[handle];
}

const std::shared_ptr<Stream>& Context::ordered_stream(CUstream handle) {
  const std::shared_ptr<Stream>& stream = stream_of(handle);
  const bool is_default = stream == default_stream_;
  for (const std::shared_ptr<Capture>& capture : captures_) {
    if (is_default && capture->holds_blocking_stream())
      capture->spoil(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "stream 0 is used while a blocking stream captures");
  }
  std::vector<Marker> after;
  for (const std::shared_ptr<Stream>& other : scheduler.busy_streams()) {
    if (stream->is_blocking && other->is_blocking && is_default != (other == default_stream_))
      after.push_back(Marker::end_of(other));
  }
  if (!after.empty()) scheduler.push(stream, {}, std::move(after));
  return stream;
}

const Marker& Context::latest_record(CUevent handle) {
  const Event& event = events[handle];
  if (event.capture)
    event.capture->spoil(CUDA_ERROR_CAPTURED_EVENT, "the event's latest record is in a capture");
  require(event.record.has_value(), CUDA_ERROR_INVALID_HANDLE,
          "the event was never recorded, so it stands for no work");
  return *event.record;
}

void Context::submit(const std::shared_ptr<Stream>& stream, const Node& node, std::vector<Marker> after) {
  if (node.awaits != nullptr) {
    after.push_back(latest_record(node.awaits));
    scheduler.push(stream, {}, std::move(after));
  } else if (node.records != nullptr) {
    Event& event = events[node.records];
    const auto time = std::make_shared<uint64_t>();
    scheduler.push(stream, [this, time] { *time = counts.work_done; }, std::move(after));
    event = {event.has_timing, Marker::end_of(stream), time};
  } else {
    const auto loan = std::make_shared<std::optional<PinnedMemory::LoanId>>();
    const auto run = [this, loan, work = node.work, footprint = node.footprint] {
      ++counts.work_done;
      if (*loan) pinned.end_loan(**loan);
      tenants_.move_in(footprint);
      work();
      if (footprint.writes_pinned) pinned.note_device_write(footprint.pinned);
    };
    scheduler.push(stream, run, std::move(after), node.footprint);
    if (!node.footprint.pinned.empty()) *loan = pinned.lend(node.footprint.pinned);
    ++counts.work_queued;
  }
}

void Context::add(CUstream handle, Node node) {
  if (const auto capture = capture_of(handle)) {
    capture->add(*stream_of(handle), std::move(node));
  } else {
    submit(ordered_stream(handle), node);
  }
}

void Context::enqueue(CUstream handle, Stream::Work work, Footprint footprint) {
  add(handle, {std::move(work), std::move(footprint)});
}

void Context::record(CUevent event, CUstream handle, bool is_external) {
  Event& recorded = events[event];
  const auto capture = capture_of(handle);
  require(capture || !is_external, "an external record needs a stream that is capturing");
  if (capture && !is_external) {
    recorded = {.has_timing = recorded.has_timing,
                .capture = capture,
                .captured_nodes = capture->tail_of(*stream_of(handle))};
  } else {
    add(handle, {.records = event});
  }
}

void Context::wait(CUstream handle, CUevent event, bool is_external) {
  const Event& awaited = events[event];
  const auto capture = capture_of(handle);
  require(capture || !is_external, "an external wait needs a stream that is capturing");
  const bool is_captured = std::ranges::find(captures_, awaited.capture) != captures_.end();
  if (is_external || (!capture && !is_captured)) {
    add(handle, {.awaits = event});
    return;
  }
  if (!is_captured)
    capture->spoil(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a capture waits for an event from outside it");
  if (capture && capture != awaited.capture)
    capture->spoil(CUDA_ERROR_STREAM_CAPTURE_MERGE, "the wait would merge two captures");
  if (stream_of(handle) == default_stream_)
    awaited.capture->spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "stream 0 cannot enter a capture");
  awaited.capture->follow(*stream_of(handle), awaited.captured_nodes);
}

void Context::launch(GraphInstance& instance, CUstream handle) {
  if (const auto capture = capture_of(handle))
    capture->spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a graph is launched into a capture");
  require(!instance.graph.is_stale, "the graph uses memory or a module that has been freed");
  const std::shared_ptr<Stream>& stream = ordered_stream(handle);
  if (instance.latest_launch) scheduler.push(stream, {}, {*instance.latest_launch});

  std::vector<Marker> ends;
  for (const Node& node : instance.graph.nodes) {
    std::vector<Marker> after;
    after.reserve(node.after.size());
    for (const size_t before : node.after) after.push_back(ends[before]);
    if (after.empty()) after.push_back(Marker::end_of(stream));
    submit(instance.lanes[node.lane], node, std::move(after));
    ends.push_back(Marker::end_of(instance.lanes[node.lane]));
  }
  ends.clear();
  for (const std::shared_ptr<Stream>& lane : instance.lanes) ends.push_back(Marker::end_of(lane));
  scheduler.push(stream, {}, std::move(ends));
  instance.latest_launch = Marker::end_of(stream);
  ++counts.graphs_launched;
}

Marker Context::end_of(CUstream handle) {
  if (const auto capture = capture_of(handle))
    capture->spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the host waits for a stream that is capturing");
  require_no_capture();
  return Marker::end_of(ordered_stream(handle));
}

Marker Context::end_of(CUevent handle) {
  const Marker& marker = latest_record(handle);
  require_no_capture();
  return marker;
}

void Context::synchronize() {
  if (!captures_.empty())
    captures_[0]->spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                        "the host waits for a context that is capturing");
  scheduler.wait_for_all();
}

void Context::begin_capture(CUstream handle, CUstreamCaptureMode mode) {
  require(stream_of(handle) != default_stream_, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
          "stream 0 cannot capture");
  require(!capture_of(handle), CUDA_ERROR_ILLEGAL_STATE, "the stream is capturing already");
  captures_.push_back(std::make_shared<Capture>(*stream_of(handle), mode));
}

Graph Context::end_capture(CUstream handle) {
  const auto capture = capture_of(handle);
  require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
  if (!capture->began_on(*stream_of(handle)))
    capture->spoil(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != std::this_thread::get_id())
    capture->spoil(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began in another thread");
  std::erase(captures_, capture);
  return std::move(*capture).finish();
}

std::shared_ptr<Capture> Context::capture_of(CUstream handle) {
  const Stream& stream = *stream_of(handle);
  const auto found = std::ranges::find_if(captures_, [&](const auto& each) { return each->holds(stream); });
  return found == captures_.end() ? nullptr : *found;
}

void Context::require_no_capture() {
  for (const std::shared_ptr<Capture>& capture : captures_) {
    const bool is_ours = capture->thread == std::this_thread::get_id();
    if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
        (capture->mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL && is_ours))
      capture->spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "this call is forbidden during a capture");
  }
}

uint64_t Context::free_bytes() const {
  return settings.memory_bytes - std::min(settings.memory_bytes, memory.used_bytes());
}

void Context::require_memory(uint64_t bytes) const {
  if (bytes > free_bytes()) throw Refusal(CUDA_ERROR_OUT_OF_MEMORY);
}

void Context::prepare_to_free(const std::function<bool(const Footprint&)>& uses_it) {
  require_no_capture();
  scheduler.wait_for_all();
  const auto retire = [&](Graph& graph) {
    graph.is_stale = graph.is_stale || std::ranges::any_of(graph.nodes, uses_it, &Node::footprint);
  };
  for (auto& [handle, graph] : graphs.all()) retire(graph);
  for (auto& [handle, instance] : graph_instances.all()) retire(instance.graph);
}

void Context::free(CUdeviceptr address) {
  const auto found = memory.allocations().find(address);
  const Region* region = found == memory.allocations().end() ? nullptr : &found->second.region;
  prepare_to_free([&](const Footprint& footprint) {
    return std::ranges::any_of(footprint.touches,
                               [&](const Touch& touch) { return touch.place.region == region; });
  });
  memory.free(address);
  tenants_.forget(region);
}

}  // namespace gradplan::simulator

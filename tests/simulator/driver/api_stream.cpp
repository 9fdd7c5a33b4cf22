// Streams and events.

#include "tests/simulator/driver/driver.h"

using namespace gradplan::simulator;

namespace {

const Marker& latest_record(const Event& event) {
  if (!event.record)
    throw Misuse(CUDA_ERROR_INVALID_HANDLE, "the event was never recorded, so it stands for no work");
  return *event.record;
}

void poll(const Marker& marker) {
  if (!marker.stream->poll(marker.position)) throw Refusal(CUDA_ERROR_NOT_READY);
}

uint64_t time_of(const Event& event) {
  require(event.has_timing, CUDA_ERROR_INVALID_HANDLE, "the event was created without timing");
  const Marker& marker = latest_record(event);
  require(marker.stream->has_reached(marker.position), CUDA_ERROR_NOT_READY,
          "nothing has waited for the event");
  return *event.time;
}

}  // namespace

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return context_call(__func__, [&](Context& context) {
    require(flags <= CU_STREAM_NON_BLOCKING, "unknown flags {:#x}", flags);
    dereference(stream) = context.create_stream(flags != CU_STREAM_NON_BLOCKING);
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return context_call(__func__, [&](Context& context) { context.destroy_stream(stream); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return context_call(__func__, [&](Context& context) { context.end_of(stream).wait(); });
}

CUresult cuStreamQuery(CUstream stream) {
  return context_call(__func__, [&](Context& context) { poll(context.end_of(stream)); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return context_call(__func__, [&](Context& context) {
    require(flags == CU_EVENT_WAIT_DEFAULT, "the flags {:#x} are not simulated", flags);
    context.enqueue(stream, [marker = latest_record(context.events[event])] { marker.wait(); });
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return context_call(__func__, [&](Context& context) {
    require(flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), "the flags {:#x} are not simulated",
            flags);
    dereference(event) = context.events.add({.has_timing = (flags & CU_EVENT_DISABLE_TIMING) == 0});
  });
}

CUresult cuEventDestroy(CUevent event) {
  return context_call(__func__, [&](Context& context) { context.events.remove(event); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  return context_call(__func__, [&](Context& context) {
    Event& event = context.events[handle];
    const auto time = std::make_shared<uint64_t>();
    event.record = context.enqueue(stream, [&context, time] { *time = context.work_done; });
    event.time = time;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return context_call(__func__, [&](Context& context) { latest_record(context.events[event]).wait(); });
}

CUresult cuEventQuery(CUevent event) {
  return context_call(__func__, [&](Context& context) { poll(latest_record(context.events[event])); });
}

// Each piece of work counts as a microsecond. The result says nothing about a real GPU.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return context_call(__func__, [&](Context& context) {
    const auto steps = static_cast<int64_t>(time_of(context.events[end]) - time_of(context.events[start]));
    dereference(milliseconds) = static_cast<float>(steps) / 1000;
  });
}

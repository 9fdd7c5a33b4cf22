// Streams and events.

#include "simulator/driver/driver.h"

using namespace gradplan::simulator;

namespace {

void poll(Context& context, const Marker& marker) {
  if (!context.scheduler.poll(marker)) throw Refusal(CUDA_ERROR_NOT_READY);
}

uint64_t time_of(Context& context, CUevent handle) {
  require(context.events[handle].has_timing, CUDA_ERROR_INVALID_HANDLE,
          "the event was created without timing");
  require(context.scheduler.has_waited_for(context.end_of(handle)), CUDA_ERROR_NOT_READY,
          "nothing has waited for the event");
  return *context.events[handle].time;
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
  return context_call(__func__, [&](Context& context) { context.scheduler.wait(context.end_of(stream)); });
}

CUresult cuStreamQuery(CUstream stream) {
  return context_call(__func__, [&](Context& context) { poll(context, context.end_of(stream)); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return context_call(__func__, [&](Context& context) {
    require(flags <= CU_EVENT_WAIT_EXTERNAL, "unknown flags {:#x}", flags);
    context.wait(stream, event, flags == CU_EVENT_WAIT_EXTERNAL);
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

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  return context_call(__func__, [&](Context& context) {
    require(flags <= CU_EVENT_RECORD_EXTERNAL, "unknown flags {:#x}", flags);
    context.record(event, stream, flags == CU_EVENT_RECORD_EXTERNAL);
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_DEFAULT);
}

CUresult cuEventSynchronize(CUevent event) {
  return context_call(__func__, [&](Context& context) { context.scheduler.wait(context.end_of(event)); });
}

CUresult cuEventQuery(CUevent event) {
  return context_call(__func__, [&](Context& context) { poll(context, context.end_of(event)); });
}

// Each piece of work counts as a microsecond. The result says nothing about a real GPU.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return context_call(__func__, [&](Context& context) {
    const auto steps = static_cast<int64_t>(time_of(context, end) - time_of(context, start));
    dereference(milliseconds) = static_cast<float>(steps) / 1000;
  });
}

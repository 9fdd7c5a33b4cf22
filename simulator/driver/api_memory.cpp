// Allocations, copies and memsets. Only the Async forms exist: the others race with non-blocking streams.
//
// Freeing waits for all queued work, as a real driver does, so a Place found at a call is still valid when
// the work runs.

#include <algorithm>

#include "simulator/driver/driver.h"

using namespace gradplan::simulator;

namespace {

/// All of the range, or none.
std::span<const std::byte> pinned_part(Context& context, std::span<const std::byte> host, CUstream stream) {
  if (context.pinned.is_pinned(host)) return host;
  if (const auto capture = context.capture_of(stream))
    capture->spoil(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a captured copy needs pinned memory");
  return {};
}

template <class T>
CUresult fill(const char* name, CUdeviceptr destination, T value, size_t count, CUstream stream) {
  return context_call(name, [&](Context& context) {
    if (count == 0) return;
    require(destination % sizeof(T) == 0, "{:#x} is not aligned to {} bytes", destination, sizeof(T));
    require(count <= SIZE_MAX / sizeof(T), "the count {} is too large", count);
    const Place place = context.memory.locate(destination, count * sizeof(T), "the destination");
    context.enqueue(stream,
                    [=] {
                      for (size_t i = 0; i < count; ++i)
                        place.region->store(place.offset + i * sizeof(T), value);
                    },
                    {"a memset", {writing(place, count * sizeof(T))}});
  });
}

}  // namespace

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return context_call(__func__, [&](Context& context) {
    dereference(free) = context.free_bytes();
    dereference(total) = context.settings.memory_bytes;
  });
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  return context_call(__func__, [&](Context& context) {
    require(bytes > 0, "the size is 0");
    context.require_no_capture();
    context.require_memory(bytes);
    dereference(pointer) = context.memory.allocate(bytes);
  });
}

CUresult cuMemFree(CUdeviceptr pointer) {
  return context_call(__func__, [&](Context& context) {
    if (pointer != 0) context.free(pointer);
  });
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  return context_call(__func__, [&](Context& context) {
    require(bytes > 0, "the size is 0");
    require((flags & ~(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_WRITECOMBINED)) == 0,
            "the flags {:#x} are not simulated", flags);
    context.require_no_capture();
    dereference(pointer) = context.pinned.allocate(bytes);
  });
}

CUresult cuMemAllocHost(void** pointer, size_t bytes) { return cuMemHostAlloc(pointer, bytes, 0); }

CUresult cuMemFreeHost(void* pointer) {
  return context_call(__func__, [&](Context& context) {
    if (pointer == nullptr) return;
    context.prepare_to_free([&](const Footprint& footprint) {
      return context.pinned.start_of(footprint.pinned.data()) == pointer;
    });
    context.pinned.free(pointer);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr destination, const void* source, size_t bytes, CUstream stream) {
  return context_call(__func__, [&](Context& context) {
    if (bytes == 0) return;
    const Place place = context.memory.locate(destination, bytes, "the destination");
    const std::span host(&dereference(static_cast<const std::byte*>(source)), bytes);
    Footprint footprint{"a copy from the host", {writing(place, bytes)}, pinned_part(context, host, stream)};
    // Pageable memory is staged before the call returns.
    const auto staged = footprint.pinned.empty()
                            ? std::make_shared<const std::vector<std::byte>>(host.begin(), host.end())
                            : nullptr;
    context.enqueue(
        stream, [=] { place.region->write(place.offset, staged ? std::span(*staged) : host); },
        std::move(footprint));
  });
}

CUresult cuMemcpyDtoHAsync(void* destination, CUdeviceptr source, size_t bytes, CUstream stream) {
  return context_call(__func__, [&](Context& context) {
    if (bytes == 0) return;
    const Place place = context.memory.locate(source, bytes, "the source");
    const std::span host(&dereference(static_cast<std::byte*>(destination)), bytes);
    context.enqueue(
        stream, [=] { place.region->read(place.offset, host); },
        {"a copy to the host", {reading(place, bytes)}, pinned_part(context, host, stream), true});
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr destination, CUdeviceptr source, size_t bytes, CUstream stream) {
  return context_call(__func__, [&](Context& context) {
    if (bytes == 0) return;
    const Place to = context.memory.locate(destination, bytes, "the destination");
    const Place from = context.memory.locate(source, bytes, "the source");
    require(destination >= source + bytes || source >= destination + bytes,
            "the source and the destination overlap");
    context.enqueue(stream, [=] { to.region->copy(to.offset, *from.region, from.offset, bytes); },
                    {"a copy on the device", {reading(from, bytes), writing(to, bytes)}});
  });
}

CUresult cuMemsetD8Async(CUdeviceptr destination, unsigned char value, size_t count, CUstream stream) {
  return fill(__func__, destination, value, count, stream);
}

CUresult cuMemsetD16Async(CUdeviceptr destination, unsigned short value, size_t count, CUstream stream) {
  return fill(__func__, destination, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr destination, unsigned value, size_t count, CUstream stream) {
  return fill(__func__, destination, value, count, stream);
}

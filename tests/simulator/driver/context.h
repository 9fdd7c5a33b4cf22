#pragma once

#include <cuda.h>

#include <memory>
#include <optional>
#include <vector>

#include "tests/simulator/driver/handles.h"
#include "tests/simulator/driver/pinned_memory.h"
#include "tests/simulator/driver/settings.h"
#include "tests/simulator/driver/stream.h"
#include "tests/simulator/interpreter/module.h"
#include "tests/simulator/memory/device_memory.h"

namespace gradplan::simulator {

struct Event {
  bool has_timing = true;
  std::optional<Marker> record;
  std::shared_ptr<uint64_t> time;  ///< Context::work_done when the stream reached the record.
};

struct Function {
  CUmodule module = nullptr;
  const Kernel* kernel = nullptr;
  uint64_t max_dynamic_shared_bytes = 0;
};

/// A device's primary context.
class Context {
 public:
  explicit Context(CUdevice ordinal);

  CUdevice device;
  Settings settings = Settings::current();
  int retain_count = 0;
  uint64_t work_done = 0;
  DeviceMemory memory;
  PinnedMemory pinned;
  Handles<CUmodule, std::unique_ptr<Module>> modules{"module"};
  Handles<CUfunction, Function> functions{"function"};
  Handles<CUevent, Event> events{"event"};

  CUstream create_stream(bool blocking);
  /// The stream's work still runs.
  void destroy_stream(CUstream handle) { streams_.remove(handle); }

  /// Queues work, after whatever stream 0's rules put before it.
  Marker enqueue(CUstream handle, Stream::Work work);
  /// Everything that a wait for this stream waits for.
  Marker end_of(CUstream handle);
  void synchronize();

 private:
  const std::shared_ptr<Stream>& ordered_stream(CUstream handle);

  Handles<CUstream, std::shared_ptr<Stream>> streams_{"stream"};
  std::shared_ptr<Stream> default_stream_;
  std::vector<std::shared_ptr<Stream>> busy_streams_;  ///< Those given work since the last synchronize().
};

}  // namespace gradplan::simulator

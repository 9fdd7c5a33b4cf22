#pragma once

#include <cuda.h>

#include <memory>
#include <optional>
#include <vector>

#include "simulator/driver/graph.h"
#include "simulator/driver/handles.h"
#include "simulator/driver/pinned_memory.h"
#include "simulator/driver/scheduler.h"
#include "simulator/driver/settings.h"
#include "simulator/driver/tenants.h"
#include "simulator/interpreter/module.h"
#include "simulator/memory/device_memory.h"

namespace gradplan::simulator {

/// Its latest record is either on a stream or in a capture.
struct Event {
  bool has_timing = true;
  std::optional<Marker> record;
  std::shared_ptr<uint64_t> time;  ///< Counts::work_done when the stream reached the record.
  std::shared_ptr<Capture> capture;
  std::set<size_t> captured_nodes;
};

struct Function {
  CUmodule module = nullptr;
  const Kernel* kernel = nullptr;
  uint64_t max_dynamic_shared_bytes = 0;
};

/// For tests of how a program uses the driver.
struct Counts {
  uint64_t work_queued = 0;  ///< Kernels, copies and library calls.
  uint64_t work_done = 0;
  uint64_t graphs_instantiated = 0;
  uint64_t graphs_launched = 0;
};

/// A device's primary context.
class Context {
 public:
  explicit Context(CUdevice ordinal);

  CUdevice device;
  Settings settings = Settings::current();
  int retain_count = 0;
  Counts counts;
  DeviceMemory memory;
  PinnedMemory pinned;
  Scheduler scheduler{settings.seed};
  Handles<CUmodule, std::unique_ptr<Module>> modules{"module"};
  Handles<CUfunction, Function> functions{"function"};
  Handles<CUevent, Event> events{"event"};
  Handles<CUgraph, Graph> graphs{"graph"};
  Handles<CUgraphExec, GraphInstance> graph_instances{"executable graph"};

  CUstream create_stream(bool blocking);
  /// The stream's work still runs.
  void destroy_stream(CUstream handle);

  /// Each of these goes after whatever stream 0's rules put before it, or into the stream's capture. Captured
  /// work runs once for each launch of its graph.
  void enqueue(CUstream handle, Stream::Work work, Footprint footprint = {});
  void record(CUevent event, CUstream handle, bool is_external);
  void wait(CUstream handle, CUevent event, bool is_external);
  void launch(GraphInstance& instance, CUstream handle);

  /// What the host waits for, if it waits for the stream or the event.
  Marker end_of(CUstream handle);
  Marker end_of(CUevent handle);
  void synchronize();

  void begin_capture(CUstream handle, CUstreamCaptureMode mode);
  Graph end_capture(CUstream handle);
  /// Null if the stream is in none.
  std::shared_ptr<Capture> capture_of(CUstream handle);
  /// For the calls that allocate, free or wait, which a capture forbids unless it is relaxed.
  void require_no_capture();

  uint64_t free_bytes() const;
  /// Throws a Refusal unless so much is free. Modules and graphs need some too, though they then keep none.
  void require_memory(uint64_t bytes) const;

  /// Waits for all work, and then retires each graph that has a node for which `uses_it` holds.
  void prepare_to_free(const std::function<bool(const Footprint&)>& uses_it);
  void free(CUdeviceptr address);

 private:
  const std::shared_ptr<Stream>& stream_of(CUstream handle);
  const std::shared_ptr<Stream>& ordered_stream(CUstream handle);
  const Marker& latest_record(CUevent handle);
  void submit(const std::shared_ptr<Stream>& stream, const Node& node, std::vector<Marker> after = {});
  void add(CUstream handle, Node node);

  Handles<CUstream, std::shared_ptr<Stream>> streams_{"stream"};
  std::shared_ptr<Stream> default_stream_;
  std::vector<std::shared_ptr<Capture>> captures_;
  Tenants tenants_;
};

}  // namespace gradplan::simulator

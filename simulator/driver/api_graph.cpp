// Graphs, which only a capture can make.

#include "simulator/driver/driver.h"

using namespace gradplan::simulator;

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return context_call(__func__, [&](Context& context) {
    require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, "unknown mode {}", static_cast<int>(mode));
    context.begin_capture(stream, mode);
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return context_call(__func__, [&](Context& context) {
    dereference(graph) = nullptr;
    *graph = context.graphs.add(context.end_capture(stream));
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return context_call(__func__, [&](Context& context) { context.graphs.remove(graph); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* handle, CUgraph graph, unsigned long long flags) {
  return context_call(__func__, [&](Context& context) {
    require(flags == 0, "the flags {:#x} are not simulated", flags);
    context.require_no_capture();
    GraphInstance instance{context.graphs[graph]};
    context.require_memory(instance.graph.nodes.size());
    while (instance.lanes.size() < instance.graph.lanes) instance.lanes.push_back(std::make_shared<Stream>());
    dereference(handle) = context.graph_instances.add(std::move(instance));
    ++context.counts.graphs_instantiated;
  });
}

// A launch that is under way still runs to its end.
CUresult cuGraphExecDestroy(CUgraphExec instance) {
  return context_call(__func__, [&](Context& context) { context.graph_instances.remove(instance); });
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  return context_call(__func__,
                      [&](Context& context) { context.launch(context.graph_instances[instance], stream); });
}

// The order of streams, races between them, and graphs.

#include <array>
#include <set>
#include <thread>

#include "simulator/driver/driver.h"
#include "tests/simulator/driver_fixture.h"

namespace gradplan::simulator {
namespace {

class Streams : public DriverFixture {
 protected:
  static CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
    CUstream stream = nullptr;
    EXPECT_OK(cuStreamCreate(&stream, flags));
    return stream;
  }

  static CUevent recorded_on(CUstream stream, unsigned flags = CU_EVENT_RECORD_DEFAULT) {
    CUevent event = nullptr;
    EXPECT_OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    EXPECT_OK(cuEventRecordWithFlags(event, stream, flags));
    return event;
  }

  static void follow(CUstream follower, CUstream leader) {
    EXPECT_OK(cuStreamWaitEvent(follower, recorded_on(leader), 0));
  }

  static CUresult increment(CUdeviceptr a, CUdeviceptr b, CUstream stream, CUfunction function) {
    std::array<void*, 2> parameters{&a, &b};
    return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters.data(), nullptr);
  }

  /// `b[0] = a[0] + 1`, where the two have the sizes that `ranges` declares.
  static CUfunction incrementer(const std::string& ranges = "r:4 w:4") {
    const std::string text =
        kernel_with("ld.global.b32 %r0, [%a]; add.s32 %r0, %r0, 1; st.global.b32 [%b], %r0;") +
        "// gradplan.arguments k " + ranges + "\n";
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    EXPECT_OK(cuModuleLoadData(&module, text.c_str()));
    EXPECT_OK(cuModuleGetFunction(&function, module, "k"));
    return function;
  }

  void begin(CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) {
    EXPECT_OK(cuStreamBeginCapture(stream(), mode));
  }

  CUgraphExec end() {
    CUgraph graph = nullptr;
    CUgraphExec instance = nullptr;
    EXPECT_OK(cuStreamEndCapture(stream(), &graph));
    EXPECT_OK(cuGraphInstantiateWithFlags(&instance, graph, 0));
    EXPECT_OK(cuGraphDestroy(graph));
    return instance;
  }

  /// The call must have failed with `code`, and left a capture that takes no more work and yields no graph.
  void expect_spoiled(CUresult result, CUresult code, const std::string& words) {
    EXPECT_EQ(result, code);
    EXPECT_TRUE(faults(result, words));
    auto* graph = std::bit_cast<CUgraph>(uintptr_t{1});
    EXPECT_EQ(cuStreamEndCapture(stream(), &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    EXPECT_EQ(graph, nullptr);
  }

  static CUresult in_another_thread(const std::function<CUresult()>& call) {
    CUcontext context = nullptr;
    EXPECT_OK(cuCtxGetCurrent(&context));
    CUresult result = CUDA_SUCCESS;
    std::thread([&] {
      cuCtxSetCurrent(context);
      result = call();
    }).join();
    return result;
  }
};

TEST_F(Streams, UnorderedWorkRacesIfItSharesBytesAndOneWrites) {
  CUfunction function = incrementer();
  const CUdeviceptr x = upload<int>({1, 2, 3});
  EXPECT_OK(cuStreamSynchronize(stream()));
  CUstream other = new_stream();
  EXPECT_OK(increment(x, x + 4, stream(), function));
  EXPECT_OK(increment(x, x + 8, other, function));
  EXPECT_TRUE(faults(increment(x + 4, x + 8, other, function),
                     "race: kernel 'k' reads bytes 4 up to 8 of an allocation that kernel 'k' writes"));
  EXPECT_TRUE(faults(cuMemsetD8Async(x + 3, 0, 1, other), "a memset writes bytes 3 up to 4"));
  EXPECT_TRUE(faults(cuMemcpyDtoDAsync(x + 8, x + 4, 4, stream()), "a copy on the device writes"));
}

TEST_F(Streams, OrderPassesThroughOtherStreamsAndThroughTheHost) {
  const CUdeviceptr x = upload<int>({1});
  const std::array others{new_stream(), new_stream(), new_stream()};
  follow(others[0], stream());
  follow(others[1], others[0]);
  EXPECT_OK(cuMemsetD32Async(x, 2, 1, others[1]));
  EXPECT_OK(cuEventSynchronize(recorded_on(others[1])));
  EXPECT_OK(cuMemsetD32Async(x, 3, 1, others[2]));
}

TEST_F(Streams, CopiesRaceInPinnedMemoryToo) {
  void* host = nullptr;
  EXPECT_OK(cuMemHostAlloc(&host, 4, 0));
  EXPECT_OK(cuMemcpyDtoHAsync(host, upload<int>({1}), 4, stream()));
  EXPECT_TRUE(faults(cuMemcpyHtoDAsync(allocate(4), host, 4, new_stream()), "of pinned memory"));
}

TEST_F(Streams, ASeedChoosesTheInterleaving) {
  const auto order_for = [&](int seed) {
    restart_with("GRADPLAN_SIMULATOR_SEED", std::to_string(seed).c_str());
    std::string order;
    for (const char name : {'a', 'b', 'c'}) {
      CUstream lane = new_stream();
      EXPECT_OK(context_call("test", [&](Context& context) {
        for (int i = 0; i < 10; ++i) context.enqueue(lane, [&order, name] { order += name; });
      }));
    }
    EXPECT_OK(cuCtxSynchronize());
    return order;
  };
  std::set<std::string> orders;
  for (int seed = 1; seed <= 20; ++seed) orders.insert(order_for(seed));
  EXPECT_GT(orders.size(), 15U);
  EXPECT_EQ(order_for(7), order_for(7));
}

TEST_F(Streams, ABufferInheritsNoValueFromTheOneThatHadItsBytes) {
  const CUdeviceptr one = upload<int>({1});
  const CUdeviceptr arena = upload<int>({7, 7, 7});
  EXPECT_OK(increment(one, arena + 4, stream(), incrementer("r:4 w:4")));
  EXPECT_OK(increment(one, arena, stream(), incrementer("r:4 w:12")));
  EXPECT_EQ(download<int>(arena, 3), (std::vector{2, -1, 7}));  // No buffer has had the last.
  EXPECT_OK(cuMemsetD32Async(arena + 4, 5, 1, stream()));
  EXPECT_OK(increment(one, arena, stream(), incrementer("r:4 w:12")));
  EXPECT_EQ(download<int>(arena, 3), (std::vector{2, 5, 7}));  // A buffer may be written in parts.
}

TEST_F(Streams, CapturedWorkRunsOnceForEachLaunch) {
  CUfunction function = incrementer();
  const CUdeviceptr x = upload<int>({0, 0, 0});
  CUstream side = new_stream();
  begin();
  follow(side, stream());
  EXPECT_OK(increment(x, x + 4, stream(), function));
  EXPECT_OK(increment(x, x + 8, side, function));
  follow(stream(), side);
  EXPECT_OK(increment(x + 8, x, stream(), function));
  CUgraphExec graph = end();
  EXPECT_EQ(download<int>(x, 3), (std::vector{0, 0, 0}));
  EXPECT_OK(cuGraphLaunch(graph, stream()));
  EXPECT_OK(cuGraphLaunch(graph, side));  // Launches of one instance never overlap.
  EXPECT_OK(cuGraphExecDestroy(graph));
  follow(stream(), side);
  EXPECT_EQ(download<int>(x, 3), (std::vector{4, 3, 3}));
}

TEST_F(Streams, AGraphRacesWithItselfAndWithOtherStreams) {
  const CUdeviceptr x = allocate(4);
  CUstream side = new_stream();
  begin();
  EXPECT_OK(cuMemsetD32Async(x, 1, 1, stream()));
  EXPECT_OK(cuGraphLaunch(end(), stream()));
  EXPECT_TRUE(faults(cuMemsetD32Async(x, 1, 1, side), "race"));

  begin();
  follow(side, stream());
  for (CUstream each : {stream(), side}) EXPECT_OK(cuMemsetD32Async(x, 1, 1, each));
  follow(stream(), side);
  EXPECT_TRUE(faults(cuGraphLaunch(end(), stream()), "race"));
}

TEST_F(Streams, TheHostCanWaitForAnExternalRecordInTheMiddleOfAGraph) {
  void* pinned = nullptr;
  EXPECT_OK(cuMemHostAlloc(&pinned, 8, 0));
  int* host = new (pinned) int[2]{};
  const CUdeviceptr x = upload<int>({5});
  begin();
  EXPECT_OK(cuMemcpyDtoHAsync(host, x, 4, stream()));
  CUevent halfway = recorded_on(stream(), CU_EVENT_RECORD_EXTERNAL);
  EXPECT_OK(cuMemcpyDtoHAsync(host + 1, x, 4, stream()));
  EXPECT_OK(cuGraphLaunch(end(), stream()));
  EXPECT_OK(cuEventSynchronize(halfway));
  EXPECT_EQ(std::pair(host[0], host[1]), std::pair(5, 0));
  EXPECT_TRUE(
      faults(cuEventRecordWithFlags(halfway, stream(), CU_EVENT_RECORD_EXTERNAL), "needs a stream that"));
}

TEST_F(Streams, AnExternalWaitBindsAtEachLaunch) {
  const CUdeviceptr x = allocate(4);
  CUstream side = new_stream();
  CUevent ready = recorded_on(side);
  begin();
  EXPECT_OK(cuStreamWaitEvent(stream(), ready, CU_EVENT_WAIT_EXTERNAL));
  EXPECT_OK(cuMemsetD32Async(x, 2, 1, stream()));
  CUgraphExec graph = end();
  EXPECT_OK(cuMemsetD32Async(x, 1, 1, side));
  EXPECT_OK(cuEventRecord(ready, side));
  EXPECT_OK(cuGraphLaunch(graph, stream()));
  EXPECT_EQ(download<int>(x, 1)[0], 2);
}

TEST_F(Streams, AGraphMustNotOutliveItsMemory) {
  const CUdeviceptr x = allocate(4);
  begin();
  EXPECT_OK(cuMemsetD32Async(x, 1, 1, stream()));
  CUgraphExec graph = end();
  EXPECT_OK(cuMemFree(x));
  EXPECT_TRUE(faults(cuGraphLaunch(graph, stream()), "has been freed"));
}

TEST_F(Streams, EveryStreamMustJoinTheCapture) {
  const CUdeviceptr x = allocate(4);
  CUstream side = new_stream();
  begin();
  follow(side, stream());
  EXPECT_OK(cuMemsetD32Async(x, 1, 1, side));
  CUgraph graph = nullptr;
  EXPECT_EQ(cuStreamEndCapture(stream(), &graph), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  EXPECT_TRUE(mentions(take_faults(), {"has not joined"}));
}

TEST_F(Streams, ACaptureEndsWhereItBegan) {
  EXPECT_TRUE(faults(cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL), "stream 0 cannot"));
  CUgraph graph = nullptr;
  CUstream side = new_stream();
  begin();
  follow(side, stream());
  expect_spoiled(cuStreamEndCapture(side, &graph), CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "another stream");
  const auto end_elsewhere = [&] {
    return in_another_thread([&] { return cuStreamEndCapture(stream(), &graph); });
  };
  begin();
  expect_spoiled(end_elsewhere(), CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread");
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_OK(end_elsewhere());
}

TEST_F(Streams, TheHostMustNotWaitForACapture) {
  constexpr CUresult kUnsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  expect_spoiled(cuStreamSynchronize(stream()), kUnsupported, "a stream that is capturing");
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  expect_spoiled(cuStreamQuery(stream()), kUnsupported, "a stream that is capturing");
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  expect_spoiled(cuCtxSynchronize(), kUnsupported, "a context that is capturing");
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  CUevent captured = recorded_on(stream());
  expect_spoiled(cuEventQuery(captured), CUDA_ERROR_CAPTURED_EVENT, "is in a capture");
  EXPECT_TRUE(faults(cuStreamWaitEvent(stream(), captured, 0), "is in a capture"));
}

TEST_F(Streams, ACaptureDependsOnNothingOutsideIt) {
  CUstream side = new_stream();
  CUevent outside = recorded_on(side);
  begin();
  expect_spoiled(cuStreamWaitEvent(stream(), outside, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                 "from outside");

  CUgraph graph = nullptr;
  begin();
  EXPECT_OK(cuStreamBeginCapture(side, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  expect_spoiled(cuStreamWaitEvent(stream(), recorded_on(side), 0), CUDA_ERROR_STREAM_CAPTURE_MERGE, "merge");
  EXPECT_OK(cuStreamEndCapture(side, &graph));

  const CUdeviceptr x = allocate(4);
  int pageable = 0;
  begin();
  expect_spoiled(cuMemcpyHtoDAsync(x, &pageable, 4, stream()), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 "pinned");

  begin();
  EXPECT_OK(cuMemsetD32Async(x, 1, 1, nullptr));
  follow(new_stream(CU_STREAM_DEFAULT), stream());
  expect_spoiled(cuMemsetD32Async(x, 1, 1, nullptr), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "stream 0 is used");
}

TEST_F(Streams, TheModeSaysWhoMayAllocateDuringACapture) {
  CUdeviceptr pointer = 0;
  const auto allocate_here = [&] { return cuMemAlloc(&pointer, 4); };
  begin(CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_OK(allocate_here());
  end();
  begin(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  EXPECT_OK(in_another_thread(allocate_here));
  expect_spoiled(allocate_here(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "forbidden during a capture");
  begin(CU_STREAM_CAPTURE_MODE_GLOBAL);
  expect_spoiled(in_another_thread(allocate_here), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "forbidden");
}

}  // namespace
}  // namespace gradplan::simulator

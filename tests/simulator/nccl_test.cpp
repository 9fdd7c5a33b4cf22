// Each test forks two ranks, which report through their exit status and the log of faults.

#include <cuda.h>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <functional>

#include "tests/simulator/machine.h"

namespace gradplan::simulator {
namespace {

constexpr size_t kCount = 4;

struct Rank {
  int number = 0;
  ncclComm_t communicator = nullptr;
  CUstream stream = nullptr;
  void* data = nullptr;

  ncclResult_t add_up(size_t count = kCount) const {
    return ncclAllReduce(data, data, count, ncclFloat32, ncclSum, communicator, stream);
  }

  bool holds(float value) const {
    std::vector<float> values(kCount);
    cuMemcpyDtoHAsync(values.data(), std::bit_cast<CUdeviceptr>(data), kCount * sizeof(float), stream);
    return cuStreamSynchronize(stream) == CUDA_SUCCESS && values == std::vector<float>(kCount, value);
  }

  bool fails_to_finish() const { return cuStreamSynchronize(stream) != CUDA_SUCCESS; }
};

/// Rank r starts with r + 1 in each element. False if it cannot join.
bool join(Rank& rank, const ncclUniqueId& id, int device) {
  CUcontext context = nullptr;
  CUdeviceptr data = 0;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, device);
  cuCtxSetCurrent(context);
  cuStreamCreate(&rank.stream, CU_STREAM_NON_BLOCKING);
  cuMemAlloc(&data, kCount * sizeof(float));
  cuMemsetD32Async(data, std::bit_cast<uint32_t>(static_cast<float>(rank.number + 1)), kCount, rank.stream);
  rank.data = std::bit_cast<void*>(data);
  return ncclCommInitRank(&rank.communicator, 2, id, rank.number) == ncclSuccess;
}

/// Gives the faults. `body` must hold on each rank that has joined.
std::string faults_of(const std::function<bool(const Rank&)>& body, int devices = 2,
                      const char* patience = "60") {
  const std::string log = testing::TempDir() + "gradplan-nccl-faults-" + std::to_string(getpid());
  ncclUniqueId id;
  EXPECT_EQ(ncclGetUniqueId(&id), ncclSuccess);
  std::vector<pid_t> children;
  for (int number = 0; number < 2; ++number) {
    if (children.emplace_back(fork()) != 0) continue;
    setenv("GRADPLAN_SIMULATOR_FAULT_LOG", log.c_str(), 1);
    setenv("GRADPLAN_SIMULATOR_DEVICES", "2", 1);
    Rank rank{number};
    const bool has_joined = join(rank, id, number % devices);
    setenv("GRADPLAN_SIMULATOR_NCCL_PATIENCE", patience, 1);
    std::_Exit(!has_joined || body(rank) ? 0 : 1);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  std::string faults = read_text(log);
  std::remove(log.c_str());
  return faults;
}

TEST(Nccl, AddsUp) {
  EXPECT_EQ(faults_of([](const Rank& rank) {
              return rank.add_up() == ncclSuccess && rank.holds(3) &&
                     ncclCommDestroy(rank.communicator) == ncclSuccess;
            }),
            "");
}

TEST(Nccl, NeedsAGpuForEachRank) {
  EXPECT_TRUE(mentions(faults_of([](const Rank&) { return false; }, 1), {"two ranks have device 0"}));
}

TEST(Nccl, ReportsAnotherCount) {
  const auto body = [](const Rank& rank) {
    return rank.add_up(kCount - rank.number) == ncclSuccess && rank.fails_to_finish();
  };
  EXPECT_TRUE(mentions(faults_of(body), {"mismatched collectives", "of 4 elements", "of 3 elements"}));
}

TEST(Nccl, ReportsACollectiveThatOnlyOneRankCaptures) {
  const auto body = [](const Rank& rank) {
    CUgraph graph = nullptr;
    CUgraphExec instance = nullptr;
    if (rank.number == 1) cuStreamBeginCapture(rank.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    rank.add_up();
    if (rank.number == 1) {
      cuStreamEndCapture(rank.stream, &graph);
      cuGraphInstantiateWithFlags(&instance, graph, 0);
      cuGraphLaunch(instance, rank.stream);
    }
    return rank.fails_to_finish();
  };
  EXPECT_TRUE(mentions(faults_of(body), {"mismatched collectives", "in a graph"}));
}

TEST(Nccl, ReportsARankThatDestroysItsCommunicatorAlone) {
  const auto body = [](const Rank& rank) {
    if (rank.number == 1) return ncclCommDestroy(rank.communicator) != ncclSuccess;
    return rank.add_up() == ncclSuccess && rank.fails_to_finish();
  };
  EXPECT_TRUE(mentions(faults_of(body), {"mismatched collectives", "rank 1 is in ncclCommDestroy"}));
}

TEST(Nccl, ReportsAGraphThatOutlivesItsCommunicator) {
  for (const auto end : {ncclCommAbort, ncclCommDestroy}) {
    const auto body = [&](const Rank& rank) {
      CUgraph graph = nullptr;
      cuStreamBeginCapture(rank.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
      rank.add_up();
      cuStreamEndCapture(rank.stream, &graph);
      const bool is_refused = end(rank.communicator) != ncclSuccess;
      cuGraphDestroy(graph);
      return is_refused && end(rank.communicator) == ncclSuccess;
    };
    EXPECT_TRUE(mentions(faults_of(body), {"deadlock: 1 of the graphs that captured its collectives"}));
  }
}

TEST(Nccl, ReportsARankThatWaitsElsewhere) {
  std::array<int, 2> pipe_ends{};
  ASSERT_EQ(pipe(pipe_ends.data()), 0);
  const auto body = [&](const Rank& rank) {
    char byte = 0;
    if (rank.number == 1) return read(pipe_ends[0], &byte, 1) == 1;
    const bool is_stuck = rank.add_up() == ncclSuccess && rank.fails_to_finish();
    return write(pipe_ends[1], &byte, 1) == 1 && is_stuck;
  };
  EXPECT_TRUE(mentions(faults_of(body, 2, "0.05"), {"deadlock", "rank 1 does not come"}));
  for (const int end : pipe_ends) close(end);
}

TEST(Nccl, ReportsAHostThatBlocksBehindADeadRank) {
  const auto body = [](const Rank& rank) {
    return rank.number == 1 || (rank.add_up() == ncclSuccess && rank.fails_to_finish());
  };
  EXPECT_TRUE(mentions(faults_of(body), {"deadlock: the host blocks"}));
}

TEST(Nccl, TellsAHostThatPollsOfADeadRank) {
  const auto body = [](const Rank& rank) {
    if (rank.number == 1) return true;
    rank.add_up();
    ncclResult_t failure = ncclSuccess;
    for (int polls = 0; polls < 3 && failure == ncclSuccess; ++polls) {
      cuStreamQuery(rank.stream);
      ncclCommGetAsyncError(rank.communicator, &failure);
    }
    return failure == ncclRemoteError && ncclCommAbort(rank.communicator) == ncclSuccess;
  };
  EXPECT_EQ(faults_of(body), "");
}

}  // namespace
}  // namespace gradplan::simulator

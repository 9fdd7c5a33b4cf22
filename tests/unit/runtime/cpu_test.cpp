#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/cpu/cores.h"
#include "runtime/cpu/features.h"
#include "runtime/cpu/shared_pools.h"
#include "tests/unit/runtime/hand_made.h"

namespace gradplan::test {
namespace {

using runtime::SharedPools;
using runtime::ThreadPool;

constexpr int kMaxThreads = 7;

/// Each thread's scratch counts the tiles that it ran.
struct alignas(64) Scratch {
  int64_t tiles = 0;
};

void count_visits(void* const* arguments, void* scratch, int64_t first, int64_t end) {
  for (int64_t tile = first; tile < end; ++tile) ++static_cast<int*>(arguments[0])[tile];
  static_cast<Scratch*>(scratch)->tiles += end - first;
}

class Pool {
 public:
  explicit Pool(int threads) : pool_(threads) {
    pool_.use_scratch(reinterpret_cast<std::byte*>(scratch.data()), sizeof(Scratch));
  }

  void run(plan::CpuKernelFunction kernel, void* argument, int64_t tiles) {
    pool_.run(kernel, &argument, tiles);
  }

  bool visits_each_tile_once(int64_t tiles) {
    std::vector<int> visits(tiles);
    run(count_visits, visits.data(), tiles);
    return std::ranges::count(visits, 1) == tiles;
  }

  std::array<Scratch, kMaxThreads> scratch{};

 private:
  ThreadPool pool_;
};

TEST(ThreadPool, RunsEveryTileOnce) {
  for (const int threads : {1, 2, 3, kMaxThreads}) {
    Pool pool(threads);
    int64_t total = 0;
    for (int launch = 0; launch < 5000; ++launch) {
      const int64_t tiles = 1 + launch * 7 % 41;
      ASSERT_TRUE(pool.visits_each_tile_once(tiles)) << threads << " threads, launch " << launch;
      total += tiles;
    }
    for (const Scratch& scratch : pool.scratch) total -= scratch.tiles;
    EXPECT_EQ(total, 0);
  }
}

TEST(ThreadPool, OneTileRunsOnTheCaller) {
  Pool pool(3);
  for (int launch = 0; launch < 100; ++launch) ASSERT_TRUE(pool.visits_each_tile_once(1));
  EXPECT_EQ(pool.scratch[0].tiles, 100);
}

/// Ends only if three threads are in it at once. The workers then outlast the caller's spinning.
void meet(void* const* arguments, void*, int64_t first, int64_t) {
  auto& arrived = *static_cast<std::atomic<int>*>(arguments[0]);
  for (++arrived; arrived < 3;) std::this_thread::yield();
  if (first != 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
  ++arrived;
}

TEST(ThreadPool, WakesSleepingWorkersAndTheCaller) {
  Pool pool(3);
  for (int launch = 0; launch < 5; ++launch) {
    std::this_thread::sleep_for(std::chrono::milliseconds(3));
    std::atomic<int> arrived = 0;
    pool.run(meet, &arrived, 3);
    EXPECT_EQ(arrived, 6);
  }
}

// A forked child has the pool but none of its workers: the extreme of being descheduled.
TEST(ThreadPool, AbsentWorkersBlockNoLaunch) {
  Pool pool(4);
  const pid_t child = fork();
  if (child == 0) _exit(pool.visits_each_tile_once(100) && pool.scratch[0].tiles == 100 ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(SharedPools, OneServesEveryPlanUntilCallsOverlap) {
  const auto first = SharedPools::of_size(3);
  const auto second = SharedPools::of_size(3);
  const ThreadPool* const only = &SharedPools::Loan(*first).pool();
  const SharedPools::Loan running(*second);
  EXPECT_EQ(&running.pool(), only);
  EXPECT_NE(&SharedPools::Loan(*first).pool(), only);
}

TEST(Cores, FollowTheAffinityMask) {
  int cores = 0;
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    cores = available_cores();
  }).join();
  EXPECT_EQ(cores, 1);
}

TEST(Cores, TheTightestAncestorSetsAVersion2Quota) {
  const TemporaryFolder root;
  const std::string membership = root.write("self", "0::/a/b\n");
  root.write("a/b/cpu.max", "max 100000\n");
  EXPECT_EQ(cgroup_cpu_quota(membership, root.path()), std::nullopt);
  root.write("cpu.max", "800000 100000\n");
  root.write("a/cpu.max", "250000 100000\n");
  EXPECT_EQ(cgroup_cpu_quota(membership, root.path()), 2.5);
}

TEST(Cores, AContainerFindsItsVersion1QuotaAtTheMount) {
  const TemporaryFolder root;
  const std::string membership = root.write("self", "3:cpuset:/other\n2:cpu,cpuacct:/docker/1234\n");
  root.write("cpu/cpu.cfs_period_us", "100000\n");
  root.write("cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cgroup_cpu_quota(membership, root.path()), std::nullopt);
  root.write("cpu/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(cgroup_cpu_quota(membership, root.path()), 3);
}

TEST(Features, AgreeWithTheCompilersOwnDetection) {
  EXPECT_TRUE(cpu_supports("sse2"));
  EXPECT_EQ(cpu_supports("fma"), __builtin_cpu_supports("fma") != 0);
  EXPECT_EQ(cpu_supports("avx2"), __builtin_cpu_supports("avx2") != 0);
  EXPECT_EQ(cpu_supports("bmi2"), __builtin_cpu_supports("bmi2") != 0);
  EXPECT_EQ(cpu_supports("avx512f"), __builtin_cpu_supports("avx512f") != 0);
  EXPECT_EQ(cpu_supports("avx512vl"), __builtin_cpu_supports("avx512vl") != 0);
  EXPECT_FALSE(cpu_supports("neon"));
}

}  // namespace
}  // namespace gradplan::test

#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "plan/plan.h"

namespace gradplan::runtime {

/// Runs the tiles of one launch after another, on the caller and on workers that live as long as the pool.
///
/// A launch gives each thread a contiguous share of the tiles, the same share for the same count, so that
/// data tends to stay in one core's cache. A thread claims its share in halves from the front, then steals
/// from the back of the others'. A launch ends when its tiles are done, not when its threads report: a worker
/// that is asleep or descheduled delays nobody unless it has claimed tiles. Waiting threads spin briefly,
/// then sleep.
class ThreadPool {
 public:
  /// `threads` counts the caller.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// In the following launches, thread i's scratch is at scratch + i * stride.
  void use_scratch(std::byte* scratch, int64_t stride) {
    scratch_ = scratch;
    scratch_stride_ = stride;
  }

  /// Runs each of the tiles, fewer than 2^32, exactly once. Their writes are visible to the caller and to
  /// later launches. Allocates nothing.
  void run(plan::CpuKernelFunction kernel, void* const* arguments, int64_t tiles) {
    if (tiles == 1 || workers_.empty()) {
      kernel(arguments, scratch_, 0, tiles);
    } else {
      run_shared(kernel, arguments, tiles);
    }
  }

 private:
  struct Tiles {
    uint32_t first = 0;
    uint32_t end = 0;
  };

  /// All that a worker needs to start lies in the one cache line that it spins on. Lines are fetched in
  /// pairs, hence 128 bytes.
  struct alignas(128) Share {
    std::atomic<Tiles> unclaimed;
    std::atomic<uint32_t> unfinished = 0;
    std::atomic<uint32_t> worker_asleep = 0;
    std::atomic<uint32_t> caller_asleep = 0;
    /// Read only after claiming a tile. That tile keeps the launch from ending, so these cannot change.
    plan::CpuKernelFunction kernel = nullptr;
    void* const* arguments = nullptr;
  };

  void run_shared(plan::CpuKernelFunction kernel, void* const* arguments, int64_t tiles);
  bool run_some(size_t thread, size_t owner);
  void work(size_t thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::byte* scratch_ = nullptr;  ///< Like a share's kernel, it is read only after claiming a tile.
  int64_t scratch_stride_ = 0;
  std::chrono::microseconds spin_time_;
  std::atomic<bool> stopping_ = false;
  pid_t process_;
};

}  // namespace gradplan::runtime

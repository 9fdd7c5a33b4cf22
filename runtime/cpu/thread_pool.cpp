#include "runtime/cpu/thread_pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <tuple>

#include "runtime/cpu/cores.h"

namespace gradplan::runtime {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

/// Long enough to outlast a serial launch or the gap between steps. Waking a sleeper takes tens of
/// microseconds.
constexpr microseconds kSpinTime{500};
/// With more threads than cores, a spinning thread keeps a core from one that has work.
constexpr microseconds kCrowdedSpinTime{2};
constexpr int kPausesPerClockReading = 32;

/// The futex is called directly because std::atomic::wait adds a spin and yields of its own.
void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

/// Returns once `ready` holds. Whoever makes it hold then calls wake(asleep). Both sides write and then read
/// in sequentially consistent order, so either the sleeper sees the change or the waker sees the flag.
template <class Ready>
void wait_until(Ready ready, std::atomic<uint32_t>& asleep, microseconds spin_time) {
  if (ready()) return;
  for (const Clock::time_point limit = Clock::now() + spin_time; Clock::now() < limit;) {
    for (int i = 0; i < kPausesPerClockReading; ++i) {
      if (ready()) return;
      __builtin_ia32_pause();
    }
  }
  for (asleep = 1; !ready(); asleep = 1) futex(asleep, FUTEX_WAIT_PRIVATE, 1);
  asleep = 0;
}

void wake(std::atomic<uint32_t>& asleep) {
  if (asleep != 0 && asleep.exchange(0) != 0) futex(asleep, FUTEX_WAKE_PRIVATE, 1);
}

}  // namespace

ThreadPool::ThreadPool(int threads)
    : shares_(threads),
      spin_time_(threads <= available_cores() ? kSpinTime : kCrowdedSpinTime),
      process_(getpid()) {
  static_assert(std::atomic<Tiles>::is_always_lock_free);
  workers_.reserve(threads - 1);
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::work, this, thread);
  } catch (const std::system_error& error) {
    stop();
    user_error("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  // A forked child has none of the workers, and can neither join nor detach them.
  if (getpid() != process_) std::ignore = new std::vector<std::thread>(std::move(workers_));
  stopping_ = true;
  for (Share& share : shares_) wake(share.worker_asleep);
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run_shared(plan::CpuKernelFunction kernel, void* const* arguments, int64_t tiles) {
  const int64_t threads = std::min(tiles, std::ssize(shares_));
  for (int64_t thread = 0; thread < threads; ++thread) {
    // Rounding up gives an odd tile to the caller, which starts first.
    const Tiles range{static_cast<uint32_t>(ceil_div(tiles * thread, threads)),
                      static_cast<uint32_t>(ceil_div(tiles * (thread + 1), threads))};
    Share& share = shares_[thread];
    share.kernel = kernel;
    share.arguments = arguments;
    share.unfinished.store(range.end - range.first, std::memory_order_relaxed);
    share.unclaimed.store(range, std::memory_order_release);
  }
  // One fence for all the stores lets their cache misses overlap.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int64_t thread = 1; thread < threads; ++thread) wake(shares_[thread].worker_asleep);

  for (int64_t owner = 0; owner < threads; ++owner) {
    while (run_some(0, owner)) {
    }
  }
  for (int64_t owner = 0; owner < threads; ++owner) {
    Share& share = shares_[owner];
    wait_until([&] { return share.unfinished == 0; }, share.caller_asleep, spin_time_);
  }
}

/// Claims half of what is left of a share and runs it. False if nothing was left.
bool ThreadPool::run_some(size_t thread, size_t owner) {
  Share& share = shares_[owner];
  Tiles left = share.unclaimed.load(std::memory_order_relaxed);
  Tiles claimed;
  Tiles rest;
  do {
    if (left.first == left.end) return false;
    const uint32_t count = std::max(1U, (left.end - left.first) / 2);
    claimed = rest = left;
    if (thread == owner) {
      claimed.end = rest.first = left.first + count;
    } else {
      claimed.first = rest.end = left.end - count;
    }
    // `left` may date from an earlier launch. If it matches all the same, the claim is good for this one.
  } while (!share.unclaimed.compare_exchange_weak(left, rest, std::memory_order_acquire));

  share.kernel(share.arguments, scratch_ + thread * scratch_stride_, claimed.first, claimed.end);
  const uint32_t done = claimed.end - claimed.first;
  if (share.unfinished.fetch_sub(done) == done) wake(share.caller_asleep);
  return true;
}

void ThreadPool::work(size_t thread) {
  Share& own = shares_[thread];
  const auto has_tiles = [&] {
    const Tiles left = own.unclaimed;
    return left.first != left.end;
  };
  while (!stopping_) {
    while (run_some(thread, thread)) {
    }
    for (size_t distance = 1; distance < shares_.size(); ++distance) {
      // The next launch may begin at any moment, and its own share comes first.
      while (!has_tiles() && run_some(thread, (thread + distance) % shares_.size())) {
      }
    }
    wait_until([&] { return has_tiles() || stopping_; }, own.worker_asleep, spin_time_);
  }
}

}  // namespace gradplan::runtime

#include "runtime/cpu/shared_pools.h"

#include <pthread.h>

#include <map>
#include <mutex>

namespace gradplan::runtime {
namespace {

// It guards the registry and every list of slots.
std::mutex mutex;

/// It is never destroyed, since other threads may still run plans while the process exits.
std::map<int, std::weak_ptr<SharedPools>>& registry() {
  static auto* const pools = [] {
    // A forked child has none of the workers, so its new plans start their own.
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                   [] {
                     registry().clear();
                     mutex.unlock();
                   });
    return new std::map<int, std::weak_ptr<SharedPools>>();
  }();
  return *pools;
}

}  // namespace

std::shared_ptr<SharedPools> SharedPools::of_size(int threads) {
  auto& known = registry();
  const std::scoped_lock lock(mutex);
  std::shared_ptr<SharedPools> pools = known[threads].lock();
  if (!pools) known[threads] = pools = std::make_shared<SharedPools>(threads);
  return pools;
}

SharedPools::SharedPools(int threads) : threads_(threads) { slots_.emplace_back(threads); }

SharedPools::Slot& SharedPools::take() {
  const std::scoped_lock lock(mutex);
  for (Slot& slot : slots_) {
    if (!slot.is_lent.exchange(true)) return slot;
  }
  Slot& added = slots_.emplace_back(threads_);
  added.is_lent = true;
  return added;
}

}  // namespace gradplan::runtime

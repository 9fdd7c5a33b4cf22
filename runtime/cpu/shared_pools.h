#pragma once

#include <list>
#include <memory>

#include "runtime/cpu/thread_pool.h"

namespace gradplan::runtime {

/// The thread pools of one size that all of a process's plans borrow. There is one, and another for each
/// further call that runs at the same time. They stop once no plan holds this.
class SharedPools {
  struct Slot {
    explicit Slot(int threads) : pool(threads) {}

    ThreadPool pool;
    std::atomic<bool> is_lent = false;
  };

 public:
  /// `threads` counts the caller.
  static std::shared_ptr<SharedPools> of_size(int threads);
  explicit SharedPools(int threads);

  /// One thread's use of a pool. It allocates nothing unless all are in use.
  class Loan {
   public:
    explicit Loan(SharedPools& pools) : slot_(pools.take()) {}
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() { slot_.is_lent = false; }

    ThreadPool& pool() const { return slot_.pool; }

   private:
    Slot& slot_;
  };

 private:
  Slot& take();

  int threads_;
  std::list<Slot> slots_;
};

}  // namespace gradplan::runtime

#pragma once

#include <optional>

#include "plan/pauses.h"
#include "runtime/arguments.h"
#include "runtime/cpu/exchange_queue.h"
#include "runtime/cpu/shared_pools.h"
#include "runtime/trace.h"
#include "support/pages.h"

namespace gradplan::runtime::cpu {

/// How many threads run a step, given Options::threads.
int thread_count(const plan::Plan& plan, int requested);

/// A plan whose code is ready to run on this CPU. Its owner provides the memory, and may change that and the
/// number of threads between steps.
class LoadedPlan {
 public:
  /// Throws UserError if this CPU cannot run the plan. `communicator` and `trace` may be null.
  LoadedPlan(const plan::Plan& plan, Communicator* communicator, Trace* trace);
  LoadedPlan(const LoadedPlan&) = delete;
  LoadedPlan& operator=(const LoadedPlan&) = delete;
  ~LoadedPlan() = default;

  int64_t scratch_bytes(int threads) const { return scratch_stride_ * threads; }

  /// Both must come before the first run().
  void use_threads(int threads, std::byte* scratch);
  void bind(std::byte* arena, std::vector<std::byte*> state);

  /// Returns the status as it stood at the commit point, or at the pause that the leg ends at. Allocates
  /// nothing.
  plan::Status run(size_t entry, size_t variant, plan::Leg leg, std::span<const void* const> inputs,
                   std::span<void* const> outputs);

 private:
  struct PreparedLaunch {
    plan::CpuKernelFunction kernel = nullptr;  ///< Null for a collective.
    int64_t tiles = 0;
    /// A collective must end at once if it repeats, or if kernels share its stream: no wait orders those.
    bool blocks = false;
  };

  /// A variant in the compact form that a step goes through.
  struct Program {
    const plan::Variant* variant;
    std::vector<PreparedLaunch> launches;
    std::optional<ArgumentTable> arguments;
  };

  Program prepare(const plan::Variant& variant) const;
  void run_launches(ThreadPool& pool, Program& program, int64_t first, int64_t end,
                    bool skips_kernels = false);

  struct alignas(kStatusStride) StatusSlot {
    plan::Status status;
  };

  std::vector<StatusSlot> statuses_;
  const plan::Plan& plan_;
  Trace* trace_;
  Pages code_;
  std::byte* scratch_ = nullptr;
  int64_t scratch_stride_;
  std::shared_ptr<SharedPools> pools_;
  ExchangeQueue exchanges_;
  std::vector<std::vector<Program>> programs_;
};

}  // namespace gradplan::runtime::cpu

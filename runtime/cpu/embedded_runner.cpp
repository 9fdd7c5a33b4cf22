#include "runtime/embedded_runner.h"

#include <unistd.h>

#include <algorithm>

#include "runtime/cpu/loaded_plan.h"
#include "runtime/replicas/replicas.h"
#include "runtime/run_progress.h"

namespace gradplan::runtime {
namespace {

class CpuRunner final : public EmbeddedRunner {
 public:
  CpuRunner(const plan::Plan& plan, const Options& options)
      : loaded_(plan, options.communicator.get(), nullptr),
        plan_(plan),
        variant_(plan.entries[0].variants[0]),
        replicas_(plan, options),
        progress_(plan, options) {}

  int64_t block_bytes() const override { return plan_.arena_bytes; }

  void run(const Call& call) override {
    const plan::Leg leg = progress_.start(call);
    const std::span<void* const> tensors = progress_.tensors();
    const auto state = tensors.first(plan_.state.size());
    const auto inputs = tensors.subspan(state.size(), variant_.inputs.size());
    use_threads(cpu::thread_count(plan_, call.threads));
    bind(call.block, state);
    if (progress_.communicates(leg)) replicas_.meet(0, 0);
    progress_.finish(leg, loaded_.run(0, 0, leg, inputs, tensors.last(variant_.outputs.size())));
  }

 private:
  /// A forked process, such as a data loader's, has none of its parent's workers and needs a new pool.
  void use_threads(int threads) {
    const pid_t process = getpid();
    if (threads == threads_ && process == process_) return;
    Pages scratch(loaded_.scratch_bytes(threads));
    loaded_.use_threads(threads, scratch.data());
    scratch_ = std::move(scratch);
    threads_ = threads;
    process_ = process;
  }

  /// Does nothing unless the arena or some state has moved.
  void bind(std::byte* arena, std::span<void* const> state) {
    internal_check(
        arena != nullptr && reinterpret_cast<uintptr_t>(arena) % plan::alignment(plan_.target) == 0,
        "a call needs an aligned arena");
    if (arena == arena_ && std::ranges::equal(state, state_)) return;
    arena_ = nullptr;  // If binding throws, the next call must bind again.
    state_.assign(state.begin(), state.end());
    std::vector<std::byte*> addresses;
    addresses.reserve(state.size());
    for (void* address : state) addresses.push_back(static_cast<std::byte*>(address));
    loaded_.bind(arena, std::move(addresses));
    arena_ = arena;
  }

  cpu::LoadedPlan loaded_;
  const plan::Plan& plan_;
  const plan::Variant& variant_;
  Replicas replicas_;  ///< It keeps the communicator alive.
  RunProgress progress_;
  Pages scratch_;
  int threads_ = 0;
  pid_t process_ = 0;
  std::byte* arena_ = nullptr;
  std::vector<void*> state_;
};

}  // namespace

std::unique_ptr<EmbeddedRunner> make_cpu_runner(const plan::Plan& plan, const Options& options) {
  return std::make_unique<CpuRunner>(plan, options);
}

}  // namespace gradplan::runtime

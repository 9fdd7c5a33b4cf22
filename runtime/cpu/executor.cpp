// An instance on the CPU: it owns whatever memory the caller has not bound.

#include "runtime/executor.h"

#include <algorithm>

#include "runtime/cpu/loaded_plan.h"
#include "support/strides.h"

namespace gradplan::runtime {
namespace {

/// All of an instance's own memory is one block, so that small tensors share huge pages too.
struct Memory {
  Memory(const plan::Plan& plan, const Options& options, int64_t scratch_bytes)
      : arena(static_cast<std::byte*>(options.bound_arena)), state(bound_state_addresses(plan, options)) {
    std::vector<std::pair<std::byte**, int64_t>> offsets;
    int64_t total = 0;
    const auto reserve = [&](std::byte*& address, int64_t bytes) {
      if (address != nullptr) return;
      offsets.emplace_back(&address, total);
      total += round_up(bytes, plan::alignment(plan::Target::cpu));
    };
    reserve(arena, plan.arena_bytes);
    reserve(scratch, scratch_bytes);
    for (size_t slot = 0; slot < plan.state.size(); ++slot)
      reserve(state[slot], spanned_bytes(plan.state[slot].variable.type, plan.state[slot].strides));
    pages = Pages(total);
    for (const auto& [address, offset] : offsets) *address = pages.data() + offset;
  }

  Pages pages;
  std::byte* arena;
  std::byte* scratch = nullptr;
  std::vector<std::byte*> state;
};

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const plan::Plan& plan, const Options& options, Trace& trace, int threads)
      : loaded_(plan, options.communicator.get(), &trace),
        memory_(plan, options, loaded_.scratch_bytes(threads)) {
    loaded_.use_threads(threads, memory_.scratch);
    loaded_.bind(memory_.arena, memory_.state);
  }

  void read_state(size_t slot, size_t offset, std::span<std::byte> bytes) override {
    std::copy_n(memory_.state[slot] + offset, bytes.size(), bytes.begin());
  }

  void write_state(size_t slot, size_t offset, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, memory_.state[slot] + offset);
  }

  std::byte* host_address(size_t slot) override { return memory_.state[slot]; }

  plan::Status run(size_t entry, size_t variant, std::span<const void* const> inputs,
                   std::span<void* const> outputs) override {
    return loaded_.run(entry, variant, {}, inputs, outputs);
  }

 private:
  cpu::LoadedPlan loaded_;
  Memory memory_;
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor(const plan::Plan& plan, const Options& options, Trace& trace) {
  return std::make_unique<CpuExecutor>(plan, options, trace, cpu::thread_count(plan, options.threads));
}

}  // namespace gradplan::runtime

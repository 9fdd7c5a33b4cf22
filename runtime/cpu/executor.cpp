#include "runtime/executor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "plan/memory_use.h"
#include "runtime/arguments.h"
#include "runtime/cpu/cores.h"
#include "runtime/cpu/exchange_queue.h"
#include "runtime/cpu/features.h"
#include "runtime/cpu/shared_pools.h"
#include "runtime/launch_order.h"
#include "runtime/trace.h"
#include "support/overloaded.h"
#include "support/pages.h"
#include "support/strides.h"

namespace gradplan::runtime {
namespace {

Pages load_code(const plan::Plan& plan) {
  std::vector<std::string> missing = plan.cpu_features;
  std::erase_if(missing, cpu_supports);
  user_check(missing.empty(),
             "the plan is for {}, and this CPU lacks {}; compile it again here, or for a lower --arch",
             plan.arch, fmt::join(missing, ", "));
  Pages code(std::ssize(plan.code));
  std::ranges::copy(plan.code, code.data());
  code.make_executable();
  return code;
}

int thread_count(const plan::Plan& plan, const Options& options) {
  return std::min<int64_t>(options.threads > 0 ? options.threads : available_cores(), plan.max_threads);
}

size_t most_collectives(const plan::Plan& plan) {
  int64_t most = 0;
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants)
      most = std::max(most, std::ranges::count_if(variant.launches, &plan::Launch::collective));
  }
  return most;
}

/// All of an instance's own memory is one block, so that small tensors share huge pages too.
struct Memory {
  Memory(const plan::Plan& plan, const Options& options, int threads) {
    std::vector<std::pair<std::byte**, int64_t>> offsets;
    int64_t total = 0;
    const auto reserve = [&](std::byte*& address, int64_t bytes) {
      if (address != nullptr) return;
      offsets.emplace_back(&address, total);
      total += round_up(bytes, plan::alignment(plan::Target::cpu));
    };
    addresses.arena = static_cast<std::byte*>(options.bound_arena);
    reserve(addresses.arena, plan.arena_bytes);
    reserve(scratch, plan::scratch_bytes_per_thread(plan) * threads);
    // Kernels only read them, so one copy serves.
    addresses.constants = const_cast<std::byte*>(plan.constants.data());
    reserve(addresses.status, sizeof(plan::Status));
    addresses.state = bound_state_addresses(plan, options);
    for (size_t slot = 0; slot < plan.state.size(); ++slot) {
      reserve(addresses.state[slot], spanned_bytes(plan.state[slot].variable.type, plan.state[slot].strides));
    }
    pages = Pages(total);
    for (const auto& [address, offset] : offsets) *address = pages.data() + offset;
  }

  Pages pages;
  Addresses addresses;
  std::byte* scratch = nullptr;
};

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const plan::Plan& plan, const Options& options, Trace& trace, int threads)
      : plan_(plan),
        trace_(trace),
        code_(load_code(plan)),
        memory_(plan, options, threads),
        scratch_stride_(plan::scratch_bytes_per_thread(plan)),
        pools_(SharedPools::of_size(threads)),
        exchanges_(options.communicator.get(), most_collectives(plan)) {
    for (const plan::Entry& entry : plan.entries) {
      auto& programs = programs_.emplace_back();
      for (const plan::Variant& variant : entry.variants) programs.push_back(prepare(variant));
    }
  }

  void read_state(size_t slot, size_t offset, std::span<std::byte> bytes) override {
    std::copy_n(memory_.addresses.state[slot] + offset, bytes.size(), bytes.begin());
  }

  void write_state(size_t slot, size_t offset, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, memory_.addresses.state[slot] + offset);
  }

  std::byte* host_address(size_t slot) override { return memory_.addresses.state[slot]; }

  plan::Status run(size_t entry, size_t variant, std::span<const void* const> inputs,
                   std::span<void* const> outputs) override {
    const plan::Variant& source = plan_.entries[entry].variants[variant];
    Program& program = programs_[entry][variant];
    program.arguments.bind(inputs, outputs);
    exchanges_.abandon();
    const SharedPools::Loan loan(*pools_);
    loan.pool().use_scratch(memory_.scratch, scratch_stride_);
    run_launches(loan.pool(), source, program, 0, source.commit_point);
    plan::Status status;
    if (!source.checks.empty()) std::memcpy(&status, memory_.addresses.status, sizeof status);
    if (status.check == 0)
      run_launches(loan.pool(), source, program, source.commit_point, source.launches.size());
    exchanges_.wait_for(INT64_MAX);
    return status;
  }

 private:
  struct Call {
    plan::CpuKernelFunction kernel;  ///< Null for a collective.
    int64_t tiles;
  };

  /// A variant in the compact form that a step walks.
  struct Program {
    ArgumentTable arguments;
    std::vector<Call> calls;
    bool shares_a_stream = false;  ///< Kernels run on the stream of its collectives.
  };

  Call call_for(const plan::Launch& launch) const {
    const auto for_kernel = [&](const plan::KernelCall& call) {
      const plan::Kernel& kernel = plan_.kernels[call.kernel];
      return Call{reinterpret_cast<plan::CpuKernelFunction>(code_.data() + kernel.code_offset), kernel.tiles};
    };
    return std::visit(
        Overloaded{for_kernel, [&](const plan::ProductCall& call) { return for_kernel(call.fallback); },
                   [](const plan::Collective&) { return Call{}; }},
        launch.action);
  }

  Program prepare(const plan::Variant& variant) const {
    Program program{{variant, memory_.addresses}};
    // The verifier has shown that all of the collectives are on one stream.
    const auto collective = std::ranges::find_if(variant.launches, &plan::Launch::collective);
    for (const plan::Launch& launch : variant.launches) {
      program.calls.push_back(call_for(launch));
      if (collective != variant.launches.end() && launch.collective() == nullptr &&
          launch.stream == collective->stream)
        program.shares_a_stream = true;
    }
    return program;
  }

  void exchange(const plan::Variant& variant, Program& program, int64_t index) {
    const plan::Launch& launch = variant.launches[index];
    exchanges_.push(index, *launch.collective(), program.arguments.of_launch(index));
    const auto holds_it = [&](const plan::Loop& loop) { return loop.first <= index && index < loop.end; };
    // Neither the next trip nor a kernel on its own stream has a wait that names it.
    if (program.shares_a_stream || std::ranges::any_of(variant.loops, holds_it)) exchanges_.wait_for(index);
  }

  void run_launches(ThreadPool& pool, const plan::Variant& variant, Program& program, int64_t first,
                    int64_t end) {
    for_each_launch(variant, first, end, [&](size_t index) {
      const Call& call = program.calls[index];
      const auto launch = [&] {
        if (!exchanges_.is_idle()) {
          for (const int64_t awaited : variant.launches[index].waits) {
            if (variant.launches[awaited].collective() != nullptr) exchanges_.wait_for(awaited);
          }
          exchanges_.advance();
        }
        if (call.kernel != nullptr) {
          pool.run(call.kernel, program.arguments.of_launch(index).data(), call.tiles);
        } else {
          exchange(variant, program, index);
        }
      };
      if (trace_.is_on()) {
        trace_.time(variant, index, launch);
      } else {
        launch();
      }
    });
  }

  const plan::Plan& plan_;
  Trace& trace_;
  Pages code_;
  Memory memory_;
  int64_t scratch_stride_;
  std::shared_ptr<SharedPools> pools_;
  ExchangeQueue exchanges_;
  std::vector<std::vector<Program>> programs_;
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor(const plan::Plan& plan, const Options& options, Trace& trace) {
  return std::make_unique<CpuExecutor>(plan, options, trace, thread_count(plan, options));
}

}  // namespace gradplan::runtime

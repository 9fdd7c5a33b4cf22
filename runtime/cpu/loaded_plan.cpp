#include "runtime/cpu/loaded_plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "plan/collectives.h"
#include "plan/launches.h"
#include "plan/memory_use.h"
#include "runtime/cpu/cores.h"
#include "runtime/cpu/features.h"
#include "runtime/launch_order.h"
#include "support/overloaded.h"

namespace gradplan::runtime::cpu {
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

size_t most_collectives(const plan::Plan& plan) {
  int64_t most = 0;
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants)
      most = std::max(most, std::ranges::count_if(variant.launches, &plan::Launch::collective));
  }
  return most;
}

}  // namespace

int thread_count(const plan::Plan& plan, int requested) {
  return std::min<int64_t>(requested > 0 ? requested : available_cores(), plan.max_threads);
}

LoadedPlan::LoadedPlan(const plan::Plan& plan, Communicator* communicator, Trace* trace)
    : statuses_(count_statuses(plan)),
      plan_(plan),
      trace_(trace != nullptr && trace->is_on() ? trace : nullptr),
      code_(load_code(plan)),
      scratch_stride_(plan::scratch_bytes_per_thread(plan)),
      exchanges_(communicator, most_collectives(plan)) {
  for (const plan::Entry& entry : plan.entries) {
    auto& programs = programs_.emplace_back();
    for (const plan::Variant& variant : entry.variants) programs.push_back(prepare(variant));
  }
}

void LoadedPlan::use_threads(int threads, std::byte* scratch) {
  pools_ = SharedPools::of_size(threads);
  scratch_ = scratch;
}

void LoadedPlan::bind(std::byte* arena, std::vector<std::byte*> state) {
  // Kernels only read the constants, so the plan's own copy serves.
  const Addresses addresses{std::move(state), const_cast<std::byte*>(plan_.constants.data()), arena,
                            reinterpret_cast<std::byte*>(statuses_.data())};
  for (std::vector<Program>& programs : programs_) {
    for (Program& program : programs) program.arguments.emplace(*program.variant, addresses);
  }
}

plan::Status LoadedPlan::run(size_t entry, size_t variant, plan::Leg leg, std::span<const void* const> inputs,
                             std::span<void* const> outputs) {
  Program& program = programs_[entry][variant];
  const plan::Variant& source = *program.variant;
  program.arguments->bind(inputs, outputs);
  exchanges_.abandon();
  const SharedPools::Loan loan(*pools_);
  loan.pool().use_scratch(scratch_, scratch_stride_);
  const int64_t first = plan::first_launch(source, leg.first);
  const int64_t end = plan::first_launch(source, leg.last + 1);
  plan::Status status;
  if (leg.last < plan::last_stretch(source)) {
    run_launches(loan.pool(), program, first, end);
    if (source.pauses[leg.last].checks > 0) status = statuses_[leg.last + 1].status;
  } else {
    run_launches(loan.pool(), program, first, source.commit_point);
    if (!source.checks.empty()) status = statuses_[0].status;
    // A replica whose plan has other pauses may have its commit point after other collectives, so all of them
    // run.
    if (status.check == 0 || plan::has_collectives(source))
      run_launches(loan.pool(), program, source.commit_point, end, /*skips_kernels=*/status.check != 0);
  }
  exchanges_.wait_for(INT64_MAX);
  return status;
}

LoadedPlan::Program LoadedPlan::prepare(const plan::Variant& variant) const {
  const auto for_kernel = [&](const plan::KernelCall& call) {
    const plan::Kernel& kernel = plan_.kernels[call.kernel];
    return PreparedLaunch{reinterpret_cast<plan::CpuKernelFunction>(code_.data() + kernel.code_offset),
                          kernel.tiles};
  };
  const Overloaded prepare_action{
      for_kernel,
      [](const plan::TunedCall&) -> PreparedLaunch {
        user_error("the plan is for the CPU, but has a launch for a GPU");
      },
      [](const plan::Collective&) { return PreparedLaunch{}; },
      [](const plan::Copy&) -> PreparedLaunch { internal_error("the CPU has no copies"); }};
  // The verifier has shown that all of the collectives are on one stream.
  const auto collective = std::ranges::find_if(variant.launches, &plan::Launch::collective);
  const bool shares_stream = collective != variant.launches.end() &&
                             std::ranges::any_of(variant.launches, [&](const plan::Launch& other) {
                               return other.collective() == nullptr && other.stream == collective->stream;
                             });
  const std::vector<long double> runs = plan::runs_of_launches(variant);
  Program program{&variant};
  for (size_t index = 0; index < runs.size(); ++index) {
    PreparedLaunch& prepared =
        program.launches.emplace_back(std::visit(prepare_action, variant.launches[index].action));
    prepared.blocks = shares_stream || runs[index] > 1;
  }
  return program;
}

void LoadedPlan::run_launches(ThreadPool& pool, Program& program, int64_t first, int64_t end,
                              bool skips_kernels) {
  const plan::Variant& variant = *program.variant;
  for_each_launch(variant, first, end, [&](int64_t index) {
    const PreparedLaunch& prepared = program.launches[index];
    const auto launch = [&] {
      if (!exchanges_.is_idle()) {
        for (const int64_t awaited : variant.launches[index].waits) {
          if (variant.launches[awaited].collective() != nullptr) exchanges_.wait_for(awaited);
        }
        exchanges_.advance();
      }
      const std::span<void*> arguments = program.arguments->of_launch(index);
      if (prepared.kernel != nullptr) {
        if (!skips_kernels) pool.run(prepared.kernel, arguments.data(), prepared.tiles);
        return;
      }
      exchanges_.push(index, *variant.launches[index].collective(), arguments);
      if (prepared.blocks) exchanges_.wait_for(index);
    };
    if (trace_ != nullptr) {
      trace_->time(variant, index, launch);
    } else {
      launch();
    }
  });
}

}  // namespace gradplan::runtime::cpu

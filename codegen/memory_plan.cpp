#include "codegen/memory_plan.h"

#include <algorithm>
#include <map>

#include "codegen/collective_plan.h"
#include "codegen/declare_arguments.h"
#include "codegen/host_plan.h"
#include "passes/memory/packing.h"
#include "support/compile_monitor.h"

namespace gradplan::codegen {
namespace {

plan::Buffer describe(const Buffer& buffer, int64_t first_launch) {
  const bool is_constant = buffer.space == plan::Space::constant;
  return {.name = buffer.name,
          .space = buffer.space,
          .slot = is_constant ? 0 : buffer.slot,
          .offset = is_constant ? buffer.slot : 0,
          .bytes = buffer.bytes(),
          .first = first_launch,
          .origin = buffer.origin,
          .type = buffer.type,
          .is_carried = buffer.is_carried,
          .after = buffer.after};
}

plan::TunedCall tuned_call(const Program& program, const Kernel& kernel, const KernelNumber& number_of) {
  const std::vector<plan::Argument> all = launch_arguments(program, kernel);
  const auto place_of = [&](BufferId buffer) -> int64_t {
    return std::ranges::find(all, buffer, &plan::Argument::buffer) - all.begin();
  };
  const auto places_of = [&](const std::vector<plan::Argument>& some) {
    ir::Ints places;
    for (const plan::Argument& argument : some) places.push_back(place_of(argument.buffer));
    return places;
  };
  const auto step_of = [&](const Kernel& own) {
    return plan::KernelStep{number_of(own), places_of(arguments(program, own))};
  };
  const Stage& contraction = kernel.stages[0];
  plan::TunedCall call{.kernels = {step_of(kernel)}, .parts = contraction.as<Contraction>()->parts};
  for (const Kernel& tiling : kernel.tilings) call.kernels.push_back(step_of(tiling));
  if (kernel.library) {
    call.library = {kernel.library->operation, places_of(kernel.library->arguments),
                    kernel.finish.empty() ? std::nullopt : std::optional(step_of(kernel.finish[0])),
                    kernel.library->is_preferred};
  }
  for (size_t i = 0; i < 2; ++i) {
    const Expr* factor = contraction.stores[0].value->operands[i];
    call.factors.at(i) = place_of((factor->kind == Expr::Kind::load ? factor : factor->operands[0])->number);
  }
  call.terms = call.parts;
  for (const Axis& axis : contraction.axes) call.terms *= axis.reduced ? axis.extent : 1;
  return call;
}

plan::Launch::Action action_of(const Program& program, const Kernel& kernel, const KernelNumber& number_of) {
  if (kernel.collective()) return *kernel.collective();
  if (const auto* copy = kernel.stages[0].as<plan::Copy>()) return *copy;
  if (kernel.library || !kernel.tilings.empty()) return tuned_call(program, kernel, number_of);
  return plan::KernelCall{number_of(kernel)};
}

/// Calls `visit` with the buffer of each argument of each launch in the loop.
void for_each_buffer_in(plan::Variant& variant, const plan::Loop& loop, const auto& visit) {
  for (int64_t launch = loop.first; launch < loop.end; ++launch) {
    for (const plan::Argument& argument : variant.launches[launch].arguments)
      visit(variant.buffers[argument.buffer]);
  }
}

/// Ends the loop at the latest launch. What it reads from before must last through every trip.
void close_loop(plan::Variant& variant, plan::Loop& loop) {
  loop.end = std::ssize(variant.launches);
  for_each_buffer_in(variant, loop, [&](plan::Buffer& buffer) {
    if (buffer.first < loop.first) buffer.last = loop.end - 1;
  });
}

/// A buffer that outlives a loop may get a part from each trip, so it must be alive from the loop's start.
void start_results_with_their_loops(plan::Variant& variant) {
  for (const plan::Loop& loop : variant.loops) {
    for_each_buffer_in(variant, loop, [&](plan::Buffer& buffer) {
      if (buffer.last >= loop.end) buffer.first = std::min(buffer.first, loop.first);
    });
  }
}

void add_launches(Program& program, const KernelNumber& number_of) {
  plan::Variant& variant = program.variant;
  std::map<BufferId, int64_t> numbers;
  std::vector<size_t> open_loops;
  auto pause = variant.pauses.begin();
  std::vector<Writes> writes(program.buffers.size());
  for (const Kernel& kernel : program.kernels) {
    stop_if_cancelled();
    const int64_t time = std::ssize(variant.launches);
    if (kernel.is_pause()) {
      pause++->launch = variant.commit_point = time;
      continue;
    }
    if (kernel.mark() && kernel.mark()->opens) {
      open_loops.push_back(variant.loops.size());
      variant.loops.push_back({time, time, kernel.mark()->trips});
      continue;
    }
    if (kernel.mark()) {
      close_loop(variant, variant.loops[open_loops.back()]);
      open_loops.pop_back();
      continue;
    }
    plan::Launch launch{.action = action_of(program, kernel, number_of),
                        .arguments = declare_arguments(program, kernel, writes),
                        .origin = main_stage(kernel).origin};
    for (const Stage& stage : kernel.stages) {
      launch.flops += flops(stage);
      launch.recomputed_flops += std::min(stage.recomputed_flops, flops(stage));
    }
    // A valid plan's counts add up without overflow.
    launch.flops = std::min(launch.flops, INT64_MAX / std::ssize(program.kernels));
    launch.recomputed_flops = std::min(launch.recomputed_flops, launch.flops);
    for (plan::Argument& argument : launch.arguments) {
      const auto [known, is_new] = numbers.emplace(argument.buffer, variant.buffers.size());
      if (is_new) variant.buffers.push_back(describe(program.buffers[argument.buffer], time));
      argument.buffer = known->second;
      plan::Buffer& buffer = variant.buffers[argument.buffer];
      buffer.last = time;
      if (buffer.space == plan::Space::status && argument.access != plan::Access::read)
        variant.commit_point = time + 1;
    }
    variant.launches.push_back(std::move(launch));
  }
}

}  // namespace

int64_t plan_memory(Program& program, const KernelNumber& number_of, int64_t alignment) {
  add_launches(program, number_of);
  start_results_with_their_loops(program.variant);
  complete_collectives(program.variant, alignment);
  complete_copies(program.variant, alignment);
  std::vector<plan::Buffer>& buffers = program.variant.buffers;
  std::vector<passes::Lifetime> lifetimes;
  lifetimes.reserve(buffers.size());
  for (const plan::Buffer& buffer : buffers) {
    lifetimes.push_back(
        {buffer.first, buffer.last + 1, buffer.space == plan::Space::arena ? buffer.bytes : 0});
  }
  const passes::Packing packing = pack_with_buckets(program.variant, lifetimes, alignment);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].space == plan::Space::arena) buffers[i].offset = packing.offsets[i];
  }
  program.variant.live_bytes = passes::live_bytes(lifetimes, alignment);
  return packing.arena_bytes;
}

}  // namespace gradplan::codegen

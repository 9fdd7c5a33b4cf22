#include "codegen/cuda/streams/plan_streams.h"

#include <algorithm>
#include <array>

#include "codegen/collective_plan.h"
#include "codegen/cuda/streams/assign.h"
#include "codegen/cuda/streams/lifetime_slack.h"
#include "codegen/hazards.h"
#include "passes/cost.h"
#include "plan/launches.h"
#include "plan/memory_use.h"
#include "plan/validate.h"
#include "support/compile_monitor.h"

namespace gradplan::codegen {
namespace {

/// With no budget, the arena may grow by one part in this many.
constexpr int64_t kAllowanceDivisor = 16;
/// The cost of an event, in launches.
constexpr double kWaitShare = 0.25;
/// The shares of the limit that may be alive at once, tried in turn. A packing wastes some of the rest.
constexpr std::array kLiveShares{1.0, 0.97, 0.9, 0.75, 0.5};
constexpr double kEnoughWaste = 0.02;

void set_dependencies(std::span<Task> tasks, Dependencies dependencies) {
  for (size_t task = 0; task < tasks.size(); ++task) tasks[task].after = std::move(dependencies[task]);
}

std::vector<Task> tasks_of(const plan::Variant& variant, const passes::TargetTraits& traits) {
  // Nested loops can make a count of runs too large to add up.
  constexpr long double kMaxRuns = 1e12;
  const std::vector<long double> runs = plan::runs_of_launches(variant);
  std::vector<Task> tasks;
  for (const plan::Launch& launch : variant.launches) {
    double time = traits.launch_time + static_cast<double>(launch.flops);
    for (const plan::Argument& argument : launch.arguments)
      time += passes::move_time(static_cast<double>(argument.end - argument.begin), traits);
    const bool is_collective = launch.collective() != nullptr;
    if (is_collective) time *= traits.link_slowdown;
    const plan::Copy* copy = launch.copy();
    if (copy != nullptr) time = passes::copy_time(static_cast<double>(launch.arguments[0].end), traits);
    tasks.push_back({.time = time * static_cast<double>(std::min(runs[tasks.size()], kMaxRuns)),
                     .is_collective = is_collective,
                     .copies_in = copy != nullptr && !copy->is_to_host,
                     .copies_out = copy != nullptr && copy->is_to_host});
  }
  set_dependencies(tasks, data_hazards(variant));
  return tasks;
}

/// For each buffer, the smallest span that covers the overlap spans of all its launches.
std::vector<Span> wanted_lifetimes(const plan::Variant& variant, std::span<const Task> tasks) {
  const std::vector<Span> spans = overlap_spans(tasks);
  std::vector<Span> wanted;
  wanted.reserve(variant.buffers.size());
  for (const plan::Buffer& buffer : variant.buffers) wanted.push_back({buffer.first, buffer.last + 1});
  for (size_t launch = 0; launch < spans.size(); ++launch) {
    for (const plan::Argument& argument : variant.launches[launch].arguments) {
      Span& life = wanted[argument.buffer];
      life = {std::min(life.begin, spans[launch].begin), std::max(life.end, spans[launch].end)};
    }
  }
  return wanted;
}

/// Returns the arena's new size, or 0 if it found nothing within `limit` and left the offsets alone.
int64_t repack(plan::Variant& variant, std::span<const Span> wanted, int64_t limit, int64_t alignment) {
  std::vector<passes::Lifetime> tight;
  tight.reserve(variant.buffers.size());
  for (const plan::Buffer& buffer : variant.buffers) {
    tight.push_back({buffer.first, buffer.last + 1,
                     buffer.space == plan::Space::arena ? round_up(buffer.bytes, alignment) : 0});
  }
  for (const double share : kLiveShares) {
    stop_if_cancelled();
    const std::vector<passes::Lifetime> stretched =
        stretch(tight, wanted, static_cast<int64_t>(share * static_cast<double>(limit)));
    const auto enough = static_cast<double>(passes::live_bytes(stretched, alignment)) * (1 + kEnoughWaste);
    const passes::Packing packing =
        pack_with_buckets(variant, stretched, alignment,
                          {.enough_bytes = std::min(limit, static_cast<int64_t>(enough)), .enough_waste = 0});
    if (packing.arena_bytes > limit) continue;
    for (size_t i = 0; i < variant.buffers.size(); ++i) {
      if (variant.buffers[i].space == plan::Space::arena) variant.buffers[i].offset = packing.offsets[i];
    }
    return packing.arena_bytes;
  }
  return 0;
}

}  // namespace

void plan_streams(plan::Plan& plan, int64_t streams, std::optional<int64_t> memory_budget,
                  const passes::TargetTraits& traits) {
  if (streams == 1) return;
  const int64_t spare =
      memory_budget ? *memory_budget - plan::peak_bytes(plan) : plan.arena_bytes / kAllowanceDivisor;
  const int64_t limit = plan.arena_bytes + std::clamp<int64_t>(spare, 0, plan::kMaxBytes - plan.arena_bytes);
  for (plan::Entry& entry : plan.entries) {
    for (plan::Variant& variant : entry.variants) {
      std::vector<Task> tasks = tasks_of(variant, traits);
      const int64_t arena_bytes =
          repack(variant, wanted_lifetimes(variant, tasks), limit, plan::alignment(plan.target));
      plan.arena_bytes = std::max(plan.arena_bytes, arena_bytes);
      set_dependencies(tasks, data_and_reuse_hazards(variant));
      std::vector<Assignment> assignments = assign_streams(tasks, streams, kWaitShare * traits.launch_time);
      for (size_t launch = 0; launch < assignments.size(); ++launch) {
        variant.launches[launch].stream = assignments[launch].stream;
        variant.launches[launch].waits = std::move(assignments[launch].waits);
      }
    }
  }
}

}  // namespace gradplan::codegen

#include "codegen/cuda/small_loops.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

namespace gradplan::codegen::cuda {
namespace {

// The light points that one block does in a cycle.
constexpr double kWorkPerCycle = 32;

/// What a trip costs in each of the two ways.
struct Trip {
  size_t opening = 0;
  double in_block = 0;
  double launched = 0;
};

int64_t count_buffers(std::span<const Stage> stages) {
  std::set<BufferId> buffers;
  for (const Stage& stage : stages) {
    for (const Access& access : accesses(stage)) buffers.insert(access.buffer);
  }
  return std::ssize(buffers);
}

}  // namespace

void choose_small_loops(std::vector<Stage>& stages, const Machine& machine) {
  std::vector<Trip> open;
  for (size_t i = 0; i < stages.size(); ++i) {
    const Stage& stage = stages[i];
    if (stage.is<LoopMark>() && stage.as<LoopMark>()->opens) {
      open.push_back({.opening = i, .launched = machine.launch_time});
    } else if (stage.is<LoopMark>()) {
      Trip trip = open.back();
      open.pop_back();
      const std::span<Stage> loop = std::span(stages).subspan(trip.opening, i + 1 - trip.opening);
      // The schedule may add a buffer of partial sums for each one that is here.
      if (2 * count_buffers(loop) > kMaxParameters) trip.in_block = INFINITY;
      const auto trips = static_cast<double>(stage.as<LoopMark>()->trips);
      if (!open.empty()) {
        open.back().in_block += trips * trip.in_block;
        open.back().launched += trips * std::min(trip.launched, trip.in_block);
      }
      if (trip.in_block > trip.launched) continue;
      for (Stage& inner : loop) {
        if (inner.is<Contraction>()) inner.kind = LoopNest{};
        if (inner.is<LoopMark>()) inner.as<LoopMark>()->is_in_kernel = true;
      }
    } else if (!open.empty()) {
      const int64_t steps = stage.is<Contraction>() ? stage.points() : work(stage);
      open.back().in_block +=
          stage.is<plan::Collective, Attention>() ? INFINITY : static_cast<double>(steps) / kWorkPerCycle;
      // Maps mostly share a launch with what they follow.
      if (std::ranges::any_of(stage.axes, &Axis::reduced)) open.back().launched += machine.launch_time;
    }
  }
}

void close_small_loops(Program& program) {
  std::vector<Kernel> kernels;
  ir::Ints repeats{1};
  for (Kernel& kernel : program.kernels) {
    const std::optional<LoopMark> mark = kernel.mark();
    const bool is_outside = repeats.size() == 1;
    if (is_outside && !(mark && mark->is_in_kernel)) {
      kernels.push_back(std::move(kernel));
      continue;
    }
    if (is_outside) kernels.emplace_back();
    for (Stage& stage : kernel.stages) {
      for (Axis& axis : stage.axes) axis.grid_axis = kNone;
      stage.repeats = repeats.back();
      kernels.back().stages.push_back(std::move(stage));
    }
    if (mark && mark->opens) repeats.push_back(saturating_product(repeats.back(), mark->trips));
    if (mark && !mark->opens) repeats.pop_back();
    const auto is_mark = [](const Stage& stage) { return stage.is<LoopMark>(); };
    if (repeats.size() == 1 && std::ranges::all_of(kernels.back().stages, is_mark)) kernels.pop_back();
  }
  program.kernels = std::move(kernels);
}

}  // namespace gradplan::codegen::cuda

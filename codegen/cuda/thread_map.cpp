#include "codegen/cuda/thread_map.h"

#include <algorithm>
#include <numeric>

#include "codegen/cuda/machine.h"
#include "codegen/kernel/scatter_sort.h"
#include "ir/axes.h"

namespace gradplan::codegen::cuda {
namespace {

// A thread takes 16 bytes of f32, or of narrow floats.
constexpr int64_t kLanes = 4;
constexpr int64_t kNarrowLanes = 8;
// A row that does not end with a whole vector needs its code twice, which only a long one is worth.
constexpr int64_t kMinRaggedExtent = 256;
constexpr double kLargeShare = 1.0 / 6;
// A vector that is taken lane by lane from scratch has four lanes in each bank.
constexpr double kLargeScratchShare = 1.0 / 64;
// Scratch can be laid out in any order, so accesses to global memory decide.
constexpr double kScratchWeight = 0.4;
// With no more terms than this, a thread's own loop beats shuffles.
constexpr int64_t kFewTerms = 4;

Traffic weigh(const Program& program, const Stage& stage, Traffic access) {
  const Buffer& buffer = program.buffers[access.buffer];
  ExprList atoms;
  atoms.add(access.address);
  access.bytes = static_cast<double>(byte_size(buffer.type.dtype));
  for (const Expr* atom : atoms.exprs()) {
    if (atom->kind == Expr::Kind::axis) access.bytes *= static_cast<double>(stage.axes[atom->number].extent);
  }
  access.bytes = buffer.is_scratch ? access.bytes * kScratchWeight
                                   : std::min(access.bytes, static_cast<double>(buffer.bytes()));
  return access;
}

/// From the largest steps of the leading access to the smallest. Loops that it does not follow come first.
std::vector<Loop> ordered_loops(Program& program, const Stage& stage, const ir::Ints& extents,
                                const Index& leader) {
  std::vector<Loop> loops = stage_loops(program, stage, extents);
  const auto is_affine = [&](const Loop& loop) { return stride_along(leader, loop.axis).has_value(); };
  if (!std::ranges::all_of(loops, is_affine)) return loops;
  std::ranges::stable_sort(loops, std::greater<>(), [&](const Loop& loop) {
    const int64_t stride = std::abs(stride_along(leader, loop.axis).value_or(0));
    return stride != 0 ? stride : INT64_MAX;
  });
  return loops;
}

std::optional<Vector> vector_of(Program& program, const Kernel& kernel, const Stage& stage,
                                const std::vector<Loop>& loops, const std::vector<Traffic>& traffic,
                                int64_t lanes) {
  const Loop& inner = loops.back();
  const bool may_have_tail = inner.extent >= kMinRaggedExtent && !has_runs(stage) &&
                             (inner.reduced || std::ranges::none_of(stage.axes, &Axis::reduced));
  if (inner.extent % lanes != 0 && !may_have_tail) return std::nullopt;
  Vector vector{inner.axis, lanes};
  for (const Axis& axis : stage.axes) {
    const bool moves = axis.grid_axis != kNone && kernel.grid[axis.grid_axis].tiles() > 1;
    vector.units.push_back(moves ? kernel.grid[axis.grid_axis].step : 0);
  }
  if (has_runs(stage)) vector.units[stage.line()->term_axis] = 1;
  for (const Loop& loop : loops)
    vector.units[loop.axis] = std::gcd(vector.units[loop.axis], loop.axis == vector.axis ? lanes : 1);
  // Lane by lane, a vector's accesses would be spread wider than a scalar's.
  const auto suits = [&](const Traffic& access) {
    return !access.is_large || !depends_on_axis(access.address, vector.axis) ||
           (access.load != nullptr ? vector.can_load(program, access.load)
                                   : vector.is_aligned(access.address));
  };
  return std::ranges::all_of(traffic, suits) ? std::optional(vector) : std::nullopt;
}

/// A product's epilogue reads f32 from shared memory, where longer vectors would meet in the banks.
int64_t most_lanes(const Kernel& kernel, const Stage& stage) {
  const bool has_narrow = std::ranges::any_of(stage.closure().exprs, is_narrow, &Expr::dtype);
  return has_narrow && kernel.stages[0].block_shape.empty() ? kNarrowLanes : kLanes;
}

Vector choose_vector(Program& program, const Kernel& kernel, const Stage& stage,
                     const std::vector<Loop>& loops, const std::vector<Traffic>& traffic) {
  if (loops.empty() ||
      (has_runs(stage) && depends_on_axis(stage.as<Scatter>()->run_length, loops.back().axis)))
    return {};
  for (int64_t lanes = most_lanes(kernel, stage); lanes >= kLanes; lanes /= 2) {
    if (std::optional<Vector> vector = vector_of(program, kernel, stage, loops, traffic, lanes))
      return *vector;
  }
  return {};
}

void choose_team(ThreadMap& map, bool is_along_terms, int64_t threads) {
  const int64_t terms = points_in(map.reduced);
  const int64_t results = points_in(map.parallel);
  if (terms <= kFewTerms) return;
  // Teams grow until every thread has work. Along contiguous terms, a warp must also read whole lines.
  map.team = std::max<int64_t>(threads / power_of_two_for(results), 1);
  if (is_along_terms) {
    const auto run = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(map.reduced.back().extent)));
    map.team = std::max(map.team, std::min(run, kWarpThreads));
  }
  map.team = std::min(map.team, power_of_two_for(terms));
  map.member_stride = is_along_terms ? 1 : threads / map.team;
}

}  // namespace

std::vector<Traffic> traffic_of(Program& program, const Stage& stage) {
  std::vector<Traffic> traffic;
  for (size_t i = 0; i < stage.stores.size(); ++i) {
    const Store& store = stage.stores[i];
    traffic.push_back(
        weigh(program, stage, {store.buffer, program.address(store.buffer, store.indices), nullptr, i}));
  }
  for (const Expr* expr : stage.exprs()) {
    if (expr->kind == Expr::Kind::load)
      traffic.push_back(weigh(program, stage, {expr->number, program.address(expr), expr}));
  }
  const double most = std::ranges::max(traffic, {}, &Traffic::bytes).bytes;
  for (Traffic& access : traffic)
    access.is_large =
        access.bytes >= most * (program.buffers[access.buffer].is_scratch ? kLargeScratchShare : kLargeShare);
  return traffic;
}

const Traffic& leading_access(const Stage& stage, const std::vector<Traffic>& traffic) {
  const auto contiguous_axis = [&](const Traffic& access) {
    for (int64_t axis = 0; axis < std::ssize(stage.axes); ++axis) {
      if (stride_along(access.address, axis) == 1) return axis;
    }
    return kNone;
  };
  std::vector<double> votes(stage.axes.size() + 1);
  for (const Traffic& access : traffic) {
    if (const int64_t axis = contiguous_axis(access); axis != kNone) votes[axis + 1] += access.bytes;
  }
  const double most = std::ranges::max(traffic, {}, &Traffic::bytes).bytes;
  return *std::ranges::max_element(traffic, {}, [&](const Traffic& access) {
    return std::tuple(access.bytes >= most * kLargeShare, votes[contiguous_axis(access) + 1], access.bytes);
  });
}

ThreadMap map_threads(Program& program, const Kernel& kernel, const Stage& stage, const ir::Ints& extents,
                      int64_t threads) {
  const std::vector<Traffic> traffic = traffic_of(program, stage);
  std::vector<Loop> loops =
      has_runs(stage) ? ordered_loops(program, stage, extents_of_results(stage, extents), traffic[0].address)
                      : ordered_loops(program, stage, extents, leading_access(stage, traffic).address);
  ThreadMap map{.vector = choose_vector(program, kernel, stage, loops, traffic)};
  const bool is_along_terms = !loops.empty() && loops.back().reduced;
  if (!loops.empty()) {
    map.tail = loops.back().extent % map.vector.lanes;
    loops.back().extent /= map.vector.lanes;
  }
  if (has_runs(stage)) {
    const int64_t terms = stage.line()->term_axis;
    loops.push_back({terms, extents_with_mean_run(stage, extents)[terms], true});
  }
  for (const Loop& loop : loops) (loop.reduced ? map.reduced : map.parallel).push_back(loop);
  map.reduces_vector = is_along_terms;
  choose_team(map, is_along_terms, threads);
  return map;
}

bool takes_a_warp(const Stage& stage) {
  if (!stage.is<Scatter>()) return mostly_sifts(stage);
  const auto& [line, destination, initial, run_length] = std::get<Scatter>(stage.kind);
  int64_t row = 1;
  for (int64_t axis = 0; axis < std::ssize(stage.axes); ++axis) {
    if (axis != line.term_axis && axis != line.line_axis && !depends_on_axis(destination, axis))
      row *= stage.axes[axis].extent;
  }
  // The lanes share the testing of the terms, or the elements that go to one place.
  return std::max(row, stage.axes[line.term_axis].extent) >= kWarpThreads / 2;
}

int64_t exchange_bytes(const Kernel& kernel, int64_t threads) {
  int64_t bytes = 0;
  for (const Stage& stage : kernel.stages) {
    if (threads == kWarpThreads || (!stage.is<LoopNest>() && !has_runs(stage))) continue;
    for (const Store& store : stage.stores) {
      if (store.combine != nullptr)
        bytes = std::max(bytes, threads * most_lanes(kernel, stage) * byte_size(store.value->dtype));
    }
  }
  return bytes;
}

int64_t points_in(const std::vector<Loop>& loops) {
  int64_t count = 1;
  for (const Loop& loop : loops) count *= loop.extent;
  return count;
}

}  // namespace gradplan::codegen::cuda

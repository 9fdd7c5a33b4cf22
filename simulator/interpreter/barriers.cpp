#include "simulator/interpreter/barriers.h"

#include <algorithm>
#include <bit>

namespace gradplan::simulator {
namespace {

constexpr uint32_t kBarrierCount = 16;

BarrierKind kind_of(const Instruction& barrier) { return static_cast<BarrierKind>(barrier.form.option); }

bool is_counted(const Instruction& barrier) {
  return kind_of(barrier) == BarrierKind::counted || kind_of(barrier) == BarrierKind::arrive;
}

int first_waiting_lane(const Warp& warp) { return std::countr_zero(warp.at_barrier().front().lanes); }

/// The value that all lanes must give one of the barrier's sources.
uint32_t operand(const Warp& warp, const Instruction& barrier, const Warp::Path& path, int source) {
  const RegisterIndex index = barrier.sources[source];
  warp.require_defined(barrier, index, path.lanes, "a barrier");
  const RegisterFile::Words& values = warp.registers().low(index);
  const uint32_t value = values[std::countr_zero(path.lanes)];
  if (const LaneMask others = path.lanes & lanes_where([&](int lane) { return values[lane] != value; }))
    warp.fail(FaultKind::divergence, barrier, std::countr_zero(others),
              "gives a barrier other operands than its warp does");
  return value;
}

uint32_t number(const Warp& warp, const Instruction& barrier, const Warp::Path& path) {
  const uint32_t number = operand(warp, barrier, path, 0);
  if (number >= kBarrierCount) {
    warp.fail(FaultKind::trap, barrier, std::countr_zero(path.lanes),
              fmt::format("uses barrier {}, but they are numbered 0 to 15", number));
  }
  return number;
}

}  // namespace

bool Barriers::open() {
  const Warp* waiter = nullptr;
  bool moved = false;
  for (int index = 0; index < std::ssize(warps_); ++index) {
    const Warp& warp = warps_[index];
    if (warp.at_barrier().empty()) continue;
    if (waiter == nullptr) waiter = &warp;
    if (is_counted(instruction_at(warp.at_barrier().front())) && !has_lane(waiting_, index))
      moved |= arrive(index);
  }
  if (waiter == nullptr) return false;
  if (moved) return true;

  const Instruction& barrier = instruction_at(waiter->at_barrier().front());
  if (is_counted(barrier)) {
    const Counted& counted = counted_[number(*waiter, barrier, waiter->at_barrier().front())];
    waiter->fail(FaultKind::divergence, barrier, first_waiting_lane(*waiter),
                 fmt::format("waits at a barrier for {} threads, but only {} arrive", counted.threads,
                             std::popcount(counted.arrived) * kWarpSize));
  }
  open_for_all(*waiter);
  return true;
}

void Barriers::require_same_barrier(const Warp& waiter, const Warp& other) const {
  const Warp::Path& first = waiter.at_barrier().front();
  const Instruction& barrier = instruction_at(first);
  const auto diverge = [&](LaneMask lanes, const std::string& instead) {
    waiter.fail(
        FaultKind::divergence, barrier, first_waiting_lane(waiter),
        fmt::format("waits at a barrier, but {} {}", other.describe(std::countr_zero(lanes)), instead));
  };
  if (other.exited() != 0) diverge(other.exited(), "has exited");
  const uint32_t wanted = number(waiter, barrier, first);
  for (const Warp::Path& path : other.at_barrier()) {
    const Instruction& found = instruction_at(path);
    const bool may_meet = &found == &barrier ||
                          (kind_of(barrier) == BarrierKind::unaligned && kind_of(found) == kind_of(barrier));
    if (!may_meet || number(other, found, path) != wanted)
      diverge(path.lanes, fmt::format("waits at another, at PTX line {}", found.line));
  }
}

/// Returns whether any warp may go on.
bool Barriers::arrive(int index) {
  Warp& warp = warps_[index];
  require_same_barrier(warp, warp);
  const Warp::Path path = warp.at_barrier().front();
  const Instruction& barrier = instruction_at(path);
  counted_.resize(kBarrierCount);
  Counted& counted = counted_[number(warp, barrier, path)];
  const uint32_t threads = operand(warp, barrier, path, 1);
  const auto refuse = [&](const std::string& what) {
    warp.fail(FaultKind::divergence, barrier, std::countr_zero(path.lanes), what);
  };
  if (threads == 0 || threads % kWarpSize != 0)
    refuse(fmt::format("counts {} threads, which are not whole warps", threads));
  if (counted.arrived != 0 && counted.threads != threads)
    refuse(fmt::format("counts {} threads at a barrier where others count {}", threads, counted.threads));
  if (has_lane(counted.arrived, index)) refuse("arrives again at a barrier that has not opened");

  block_.addresses.shared_history().catch_up();
  counted.threads = threads;
  counted.arrived |= lane_bit(index);
  std::ranges::transform(counted.ordered, warp.partial_barriers().warps, counted.ordered.begin(),
                         std::ranges::max);
  counted.ordered[index] = block_.memory.advance_time();
  const bool waits = kind_of(barrier) == BarrierKind::counted;
  if (waits) {
    counted.waiting |= lane_bit(index);
    waiting_ |= lane_bit(index);
  } else {
    warp.leave_barrier();
  }
  if (std::popcount(counted.arrived) * uint32_t{kWarpSize} < threads) return !waits;

  for_each_lane(counted.waiting, [&](int waiter) {
    warps_[waiter].partial_barriers().warps = counted.ordered;
    warps_[waiter].leave_barrier();
  });
  waiting_ &= ~counted.waiting;
  counted = {};
  return true;
}

void Barriers::open_for_all(const Warp& waiter) {
  for (const Warp& warp : warps_) require_same_barrier(waiter, warp);
  const Instruction& barrier = instruction_at(waiter.at_barrier().front());
  if (barrier.result_count != 0) reduce(barrier);
  block_.last_barrier = block_.memory.advance_time();
  block_.addresses.shared_history().forget();
  for (Warp& warp : warps_) warp.leave_barrier();
}

void Barriers::reduce(const Instruction& barrier) {
  Bits count = 0;
  for (const Warp& warp : warps_) {
    warp.require_defined(barrier, barrier.sources[1], warp.live(), "a barrier's reduction");
    count += std::popcount(warp.live() & warp.registers().true_lanes(barrier.sources[1]));
  }
  const bool holds =
      kind_of(barrier) == BarrierKind::all ? count == ptx::volume(block_.launch.block) : count != 0;
  for (Warp& warp : warps_) {
    warp.registers().fill(barrier.results[0], kind_of(barrier) == BarrierKind::count ? count : holds);
    warp.registers().mark_defined(barrier.results[0], warp.live());
  }
}

}  // namespace gradplan::simulator

#include "simulator/sample/counters.h"

#include <bit>

namespace gradplan::simulator {
namespace {

/// Adds the bytes of one sector that were not yet `used`.
void add_bytes(Traffic& traffic, uint32_t& used, uint32_t bytes) {
  if (used == 0) traffic.sector_bytes += kSectorBytes;
  traffic.used_bytes += std::popcount(bytes & ~used);
  used |= bytes;
}

}  // namespace

Traffic& Traffic::operator+=(const Traffic& other) {
  requested_bytes += other.requested_bytes;
  used_bytes += other.used_bytes;
  sector_bytes += other.sector_bytes;
  return *this;
}

Counts& Counts::operator+=(const Counts& other) {
  executions += other.executions;
  reads += other.reads;
  writes += other.writes;
  shared.actual += other.shared.actual;
  shared.ideal += other.shared.ideal;
  return *this;
}

Counts Counters::total() const {
  Counts total;
  for (const Counts& counts : counts_) total += counts;
  return total;
}

void Counters::ran(uint32_t first, uint32_t end) {
  for (uint32_t pc = first; pc < end; ++pc) {
    if (!kernel_.opcodes[pc].empty()) ++counts_[pc].executions;
  }
}

void Counters::accessed(uint32_t instruction, Space space, const WarpAccess& access, uint64_t shift) {
  Counts& counts = counts_[instruction];
  if (space == Space::shared) {
    PerLane<uint32_t> addresses;
    for (int lane = 0; lane < kWarpSize; ++lane)
      addresses[lane] = static_cast<uint32_t>(access.offsets[lane] + shift);
    const bool is_plain_load = kernel_.opcodes[instruction].starts_with("ld.");
    counts += {.shared = count_wavefronts(addresses, access.lanes, access.bytes, is_plain_load)};
  }
  if (space != Space::global) return;

  Traffic& request = writes(access.kind) ? counts.writes : counts.reads;
  Footprint& block = writes(access.kind) ? writes_ : reads_;
  request.requested_bytes += std::popcount(access.lanes) * access.bytes;
  block.traffic.requested_bytes += std::popcount(access.lanes) * access.bytes;
  PerLane<uint64_t> sectors;
  PerLane<uint32_t> used{};
  int count = 0;
  for_each_lane(access.lanes, [&](int lane) {
    const uint64_t address = access.offsets[lane] + shift;
    int index = count - 1;
    while (index >= 0 && sectors[index] != address / kSectorBytes) --index;
    if (index < 0) index = count++;
    sectors[index] = address / kSectorBytes;
    add_bytes(request, used[index], low_bits(access.bytes) << address % kSectorBytes);
  });
  for (int i = 0; i < count; ++i) add_bytes(block.traffic, block.sectors[sectors[i]], used[i]);
}

void Counters::ended_block() {
  reads_.sectors.clear();
  writes_.sectors.clear();
}

}  // namespace gradplan::simulator

#include "simulator/sample/banks.h"

#include <algorithm>

#include "simulator/ptx/types.h"

namespace gradplan::simulator {
namespace {

constexpr uint32_t kRowBytes = 128;

bool pairs_up(const PerLane<uint32_t>& addresses, LaneMask lanes, int distance) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if (has_lane(lanes, lane) && has_lane(lanes, lane ^ distance) &&
        addresses[lane] != addresses[lane ^ distance])
      return false;
  }
  return true;
}

/// Aligned accesses of one width have either all their banks in common or none, so the first stands for them.
uint64_t passes(const PerLane<uint32_t>& addresses, LaneMask lanes) {
  std::array<uint8_t, 32> counts{};
  std::array<PerLane<uint32_t>, 32> rows;
  uint8_t most = 0;
  for_each_lane(lanes, [&](int lane) {
    const uint32_t bank = addresses[lane] % kRowBytes / 4;
    const uint32_t row = addresses[lane] / kRowBytes;
    for (int i = 0; i < counts[bank]; ++i) {
      if (rows[bank][i] == row) return;
    }
    rows[bank][counts[bank]] = row;
    most = std::max(most, ++counts[bank]);
  });
  return most;
}

}  // namespace

Wavefronts count_wavefronts(const PerLane<uint32_t>& addresses, LaneMask lanes, uint32_t bytes,
                            bool may_pair) {
  uint32_t together = kRowBytes / std::max(bytes, 4U);
  if (bytes > 4 && may_pair && (pairs_up(addresses, lanes, 1) || pairs_up(addresses, lanes, 2)))
    together *= 2;
  Wavefronts wavefronts;
  for (uint32_t first = 0; first < kWarpSize; first += together) {
    const auto served = static_cast<LaneMask>(lanes & low_bits(together) << first);
    if (served == 0) continue;
    wavefronts.actual += passes(addresses, served);
    ++wavefronts.ideal;
  }
  return wavefronts;
}

}  // namespace gradplan::simulator

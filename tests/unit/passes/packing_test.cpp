#include "passes/memory/packing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <random>
#include <tuple>

#include "support/error.h"

namespace gradplan::passes {
namespace {

/// Replays the allocations in time order, and fails if one lands on a buffer that is alive.
void expect_valid(const std::vector<Lifetime>& buffers, const Packing& packing, int64_t alignment) {
  ASSERT_EQ(packing.offsets.size(), buffers.size());
  std::vector<std::tuple<int64_t, bool, size_t>> events;  // At equal times, deaths sort before births.
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].bytes == 0 || buffers[i].begin == buffers[i].end) continue;
    events.emplace_back(buffers[i].begin, true, i);
    events.emplace_back(buffers[i].end, false, i);
  }
  std::ranges::sort(events);

  std::map<int64_t, int64_t> alive{{-1, 0}, {packing.arena_bytes, packing.arena_bytes}};  // With two walls.
  for (const auto& [time, born, i] : events) {
    const int64_t low = packing.offsets[i];
    if (!born) {
      alive.erase(low);
      continue;
    }
    ASSERT_TRUE(low >= 0 && low < packing.arena_bytes && low % alignment == 0) << "buffer " << i;
    const auto above = alive.lower_bound(low);
    ASSERT_LE(low + buffers[i].bytes, above->first) << "buffer " << i;
    ASSERT_GE(low, std::prev(above)->second) << "buffer " << i;
    alive[low] = low + buffers[i].bytes;
  }
  EXPECT_GE(packing.arena_bytes, live_bytes(buffers, alignment));
}

TEST(Packing, LifetimesAreHalfOpen) {
  const std::vector<Lifetime> apart{{0, 2, 64}, {2, 4, 64}};
  const std::vector<Lifetime> together{{0, 3, 64}, {2, 4, 64}};
  EXPECT_EQ(pack(apart, 64).arena_bytes, 64);
  EXPECT_EQ(live_bytes(apart, 64), 64);
  EXPECT_EQ(pack(together, 64).arena_bytes, 128);
  EXPECT_EQ(live_bytes(together, 64), 128);
}

TEST(Packing, RoundsSizesUpToTheAlignment) {
  const std::vector<Lifetime> buffers{{0, 1, 1}, {0, 1, 65}};
  EXPECT_EQ(pack(buffers, 64).offsets, (std::vector<int64_t>{128, 0}));
  EXPECT_EQ(pack(buffers, 64).arena_bytes, 192);
  EXPECT_EQ(live_bytes(buffers, 64), 192);
}

TEST(Packing, EmptyBuffersTakeNoRoom) {
  EXPECT_EQ(pack({}, 64).arena_bytes, 0);
  const std::vector<Lifetime> buffers{{0, 4, 0}, {2, 2, 1000}, {0, 4, 64}};
  EXPECT_EQ(pack(buffers, 64).offsets, (std::vector<int64_t>{0, 0, 0}));
  EXPECT_EQ(pack(buffers, 64).arena_bytes, 64);
}

TEST(Packing, FindsTheFloorWhereLargestFirstDoesNot) {
  // Largest first puts both threes at 0, and the twos at 3 and 5.
  const std::vector<Lifetime> chain{{0, 2, 3}, {1, 4, 2}, {3, 6, 2}, {5, 7, 3}};
  EXPECT_EQ(pack(chain, 1).arena_bytes, 5);
}

TEST(Packing, RefusesSizesThatOverflow) {
  const std::vector<Lifetime> buffers(4, {0, 1, int64_t{1} << 61});
  EXPECT_THROW(pack(buffers, 64), UserError);
  EXPECT_THROW(live_bytes(buffers, 64), UserError);
}

TEST(Packing, RandomBuffersNeverOverlap) {
  std::mt19937 random(1);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random()) % limit; };
  for (int trial = 0; trial < 300; ++trial) {
    const int64_t times = 1 + below(70);
    const int64_t alignment = int64_t{1} << below(7);
    std::vector<Lifetime> buffers(below(120));
    for (Lifetime& buffer : buffers) {
      buffer.begin = below(times) - 5;
      buffer.end = buffer.begin + below(1 + below(times));
      buffer.bytes = below(int64_t{1} << below(12));
    }
    const Packing packing = pack(buffers, alignment);
    expect_valid(buffers, packing, alignment);
    EXPECT_EQ(pack(buffers, alignment).offsets, packing.offsets);
  }
}

TEST(Packing, PacksALargeTrainingStepTightly) {
  // Each layer keeps an activation for the backward pass, and has three short-lived buffers.
  constexpr int64_t kLayers = 5000;
  std::mt19937 random(2);
  const auto size = [&] { return int64_t{1000} * (1 + static_cast<int64_t>(random() % 200)); };
  std::vector<Lifetime> buffers;
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    const int64_t forward = 2 * layer;
    const int64_t backward = 4 * kLayers - forward;
    buffers.insert(buffers.end(), {{forward, forward + 2, size()},
                                   {forward + 1, backward + 1, size()},
                                   {backward, backward + 2, size()},
                                   {backward + 1, backward + 4, size()}});
  }
  const Packing packing = pack(buffers, 64);
  expect_valid(buffers, packing, 64);
  EXPECT_LE(packing.arena_bytes, live_bytes(buffers, 64) * 101 / 100);
}

}  // namespace
}  // namespace gradplan::passes

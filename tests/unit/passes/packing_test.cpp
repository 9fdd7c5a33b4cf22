#include "passes/memory/packing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <random>
#include <tuple>

#include "passes/memory/skyline_search.h"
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

/// Buffers that fill `capacity` exactly at every time. Each covers part of the lowest stretch of a skyline,
/// so that no straight cut takes the packing apart.
std::vector<Lifetime> perfect_packing(uint32_t seed, int64_t times, int64_t capacity) {
  std::mt19937 random(seed);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random()) % most; };
  std::vector<Lifetime> buffers;
  std::vector<int64_t> skyline(times);
  for (auto low = skyline.begin(); *low < capacity; low = std::ranges::min_element(skyline)) {
    const auto wall = std::find_if(low, skyline.end(), [&](int64_t height) { return height != *low; });
    const int64_t length = std::min(wall - low, up_to(times / 2));
    // Often it is level with a neighbour, or the stretches would only ever get shorter.
    int64_t top = std::min(capacity, *low + up_to(capacity / 4));
    if (wall != skyline.end() && up_to(2) == 1) top = std::min(top, *wall);
    if (low != skyline.begin() && up_to(2) == 1) top = std::min(top, low[-1]);
    buffers.push_back({low - skyline.begin(), low - skyline.begin() + length, top - *low});
    std::fill_n(low, length, top);
  }
  return buffers;
}

TEST(Packing, FindsPerfectPackingsThatGreedyMisses) {
  constexpr int64_t kCapacity = 1000;
  constexpr int kProblems = 8;
  int64_t greedy_total = 0;
  int perfect = 0;
  for (uint32_t seed = 0; seed < kProblems; ++seed) {
    const std::vector<Lifetime> buffers = perfect_packing(seed, 30, kCapacity);
    greedy_total += pack(buffers, 1, {.work = 0}).arena_bytes;
    const Packing packing = pack(buffers, 1, {.work = 500'000'000, .enough_waste = 0});
    expect_valid(buffers, packing, 1);
    EXPECT_LE(packing.arena_bytes, kCapacity * 103 / 100) << seed;
    perfect += packing.arena_bytes == kCapacity;
  }
  EXPECT_GT(greedy_total, kProblems * kCapacity * 11 / 10);
  EXPECT_GT(perfect, kProblems / 2);
}

TEST(Packing, FitsThousandsOfSmallBuffersAroundHardLargeOnes) {
  std::vector<Lifetime> buffers = perfect_packing(1, 30, 1000);
  for (Lifetime& buffer : buffers) buffer = {100 * buffer.begin, 100 * buffer.end, buffer.bytes << 20};
  for (int64_t time = 0; time < 3000; ++time)
    buffers.push_back({time, time + 1 + time % 40, 1 + time * 997 % 9000});
  const Packing packing = pack(buffers, 64);
  expect_valid(buffers, packing, 64);
  EXPECT_LE(packing.arena_bytes, live_bytes(buffers, 64) * 103 / 100);
}

/// Every packing can be let fall in the order of its offsets, so one order gives the best.
int64_t smallest_arena(const std::vector<Lifetime>& buffers, std::vector<int64_t> skyline, uint32_t placed,
                       int64_t best) {
  const int64_t height = std::ranges::max(skyline);
  if (height >= best || placed + 1 == 1U << buffers.size()) return std::min(height, best);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if ((placed >> i & 1) != 0) continue;
    std::vector<int64_t> next = skyline;
    const std::span life(next.begin() + buffers[i].begin, next.begin() + buffers[i].end);
    std::ranges::fill(life, std::ranges::max(life) + buffers[i].bytes);
    best = smallest_arena(buffers, std::move(next), placed | 1U << i, best);
  }
  return best;
}

TEST(Packing, TheSearchIsExact) {
  // Buffers that are never more than 4 high at once, yet do not fit in 4.
  const std::vector<Lifetime> awkward{{0, 1, 2}, {0, 2, 2}, {1, 3, 1}, {1, 4, 1},
                                      {2, 4, 1}, {3, 5, 2}, {4, 5, 2}, {2, 3, 1}};
  std::mt19937 random(3);
  int above_the_floor = 0;
  for (int trial = 0; trial < 24; ++trial) {
    std::vector<Lifetime> buffers = awkward;
    for (Lifetime& buffer : buffers)
      buffer.bytes = 4 * buffer.bytes - static_cast<int64_t>(random() % (1 + trial % 4));
    const int64_t best =
        smallest_arena(buffers, std::vector<int64_t>(5), 0, pack(buffers, 1).arena_bytes + 1);
    const PackingProblem problem(buffers);
    SkylineSearch search(problem);
    int64_t work = 0;
    EXPECT_EQ(search.attempt(best - 1, work, INT32_MAX), SkylineSearch::Outcome::impossible);
    ASSERT_EQ(search.attempt(best, work, INT32_MAX), SkylineSearch::Outcome::packed);
    expect_valid(buffers, {search.offsets(), best}, 1);
    EXPECT_EQ(pack(buffers, 1).arena_bytes, best);
    above_the_floor += best > problem.floor;
  }
  EXPECT_GT(above_the_floor, 0);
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

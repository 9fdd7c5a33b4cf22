#include "simulator/sample/choice.h"

#include <algorithm>
#include <map>
#include <random>
#include <set>

namespace gradplan::simulator {
namespace {

constexpr uint64_t kProbedInstructions = 20'000;
/// Bounds the search where nearly every block runs other code than its neighbour.
constexpr size_t kMaxProbes = 4096;

class Reach : public Observer {
 public:
  explicit Reach(const Kernel& kernel) : instructions(kernel.instructions.size()) {}

  void ran(uint32_t first, uint32_t end) override {
    std::fill(instructions.begin() + first, instructions.begin() + end, true);
  }
  void accessed(uint32_t /*unused*/, Space /*unused*/, const WarpAccess& /*unused*/,
                uint64_t /*unused*/) override {}
  void ended_block() override {}

  std::vector<bool> instructions;
};

class BoundarySearch {
 public:
  explicit BoundarySearch(SparseLaunch& launch) : launch_(launch) {}

  void bisect(uint64_t low, uint64_t high, std::set<uint64_t>& found) {
    if (reached_.size() >= kMaxProbes || reached(low) == reached(high)) return;
    if (high == low + 1) {
      found.insert({low, high});
      return;
    }
    const uint64_t middle = low + (high - low) / 2;
    bisect(low, middle, found);
    bisect(middle, high, found);
  }

 private:
  const std::vector<bool>& reached(uint64_t block) {
    if (!reached_.contains(block)) {
      Reach reach(launch_.kernel());
      launch_.run({block}, kProbedInstructions, &reach);
      reached_[block] = std::move(reach.instructions);
    }
    return reached_[block];
  }

  SparseLaunch& launch_;
  std::map<uint64_t, std::vector<bool>> reached_;
};

}  // namespace

std::vector<uint64_t> choose_blocks(SparseLaunch& launch, uint64_t seeded, uint64_t seed) {
  const uint64_t count = launch.blocks();
  std::set<uint64_t> blocks{0, count - 1};
  std::mt19937_64 random(seed);
  while (blocks.size() < count && blocks.size() - 2 < seeded) blocks.insert(random() % count);

  const std::vector<uint64_t> fixed(blocks.begin(), blocks.end());
  BoundarySearch search(launch);
  for (size_t i = 1; i < fixed.size(); ++i) search.bisect(fixed[i - 1], fixed[i], blocks);
  return {blocks.begin(), blocks.end()};
}

}  // namespace gradplan::simulator

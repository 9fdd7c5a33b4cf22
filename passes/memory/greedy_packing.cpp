#include "passes/memory/greedy_packing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <numeric>
#include <tuple>

#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

constexpr int64_t kMaxBytes = std::numeric_limits<int64_t>::max();
constexpr int64_t kWorkPerBuffer = 600;
constexpr int64_t kWorkPerExtent = 8;

/// The offsets from `low` up to, but not including, `high`.
struct Extent {
  int64_t low;
  int64_t high;
};

/// Extents in order, with those that touch merged. Buffers mostly lie side by side, so the list stays short.
class ExtentSet {
 public:
  void insert(Extent extent) {
    const auto first = std::ranges::lower_bound(extents_, extent.low, {}, &Extent::high);
    const auto last = std::ranges::upper_bound(extents_, extent.high, {}, &Extent::low);
    if (first != last) extent = {std::min(extent.low, first->low), std::max(extent.high, (last - 1)->high)};
    extents_.insert(extents_.erase(first, last), extent);
  }
  void append_to(std::vector<Extent>& list) const {
    list.insert(list.end(), extents_.begin(), extents_.end());
  }

 private:
  std::vector<Extent> extents_;
};

/// Which offsets are taken when: a segment tree over time. A query reads a few merged sets, not each of the
/// thousands of activations that may be alive.
class Occupancy {
 public:
  explicit Occupancy(size_t times) : leaves_(std::bit_ceil(times)), nodes_(2 * leaves_) {}

  void take(const Lifetime& buffer, Extent extent) {
    visit(buffer, [&](Node& node, bool covered) {
      node.sometime.insert(extent);
      if (covered) node.throughout.insert(extent);
    });
  }

  /// What is taken at some time in the buffer's life, by rising `low`. The extents may overlap.
  std::vector<Extent> taken(const Lifetime& buffer) {
    std::vector<Extent> extents;
    visit(buffer, [&](Node& node, bool covered) {
      const auto sorted = std::ssize(extents);
      (covered ? node.sometime : node.throughout).append_to(extents);
      std::ranges::inplace_merge(extents, extents.begin() + sorted, {}, &Extent::low);
    });
    return extents;
  }

 private:
  /// Each set leaves out what the node's ancestors hold `throughout`.
  struct Node {
    ExtentSet throughout;  ///< Taken by buffers that live through the node's whole span.
    ExtentSet sometime;    ///< Taken at any time in that span.
  };

  /// Calls `action` on the largest nodes that the buffer's life covers, and on their ancestors.
  template <class Action>
  void visit(const Lifetime& buffer, const Action& action) {
    visit(buffer, action, 1, 0, static_cast<int64_t>(leaves_));
  }

  template <class Action>
  void visit(const Lifetime& buffer, const Action& action, size_t node, int64_t begin, int64_t end) {
    if (buffer.end <= begin || end <= buffer.begin) return;
    const bool covered = buffer.begin <= begin && end <= buffer.end;
    action(nodes_[node], covered);
    if (covered) return;
    const int64_t middle = (begin + end) / 2;
    visit(buffer, action, 2 * node, begin, middle);
    visit(buffer, action, 2 * node + 1, middle, end);
  }

  size_t leaves_;
  std::vector<Node> nodes_;
};

/// The start of the smallest gap that holds `bytes`, or else the end of all that is taken.
int64_t best_fit(const std::vector<Extent>& taken, int64_t bytes) {
  Extent best{0, kMaxBytes};
  int64_t top = 0;
  for (const Extent& extent : taken) {
    const int64_t gap = extent.low - top;
    if (gap >= bytes && gap < best.high - best.low) best = {top, extent.low};
    top = std::max(top, extent.high);
  }
  return best.high == kMaxBytes ? top : best.low;
}

struct Traits : Lifetime {
  int64_t crowd = 0;  ///< The most bytes alive at any moment of its life.

  int64_t duration() const { return end - begin; }
};

std::vector<Traits> traits_of(const PackingProblem& problem) {
  std::vector<Traits> buffers;
  buffers.reserve(problem.buffers.size());
  for (const Lifetime& buffer : problem.buffers) buffers.push_back({buffer});
  // After each round, peaks[t] is the most bytes alive in the `width` times from t. Two such windows cover a
  // life.
  std::vector<int64_t> peaks = problem.live;
  for (int64_t width = 1; width <= std::ssize(peaks); width *= 2) {
    for (Traits& buffer : buffers) {
      if (buffer.duration() / width == 1)
        buffer.crowd = std::max(peaks[buffer.begin], peaks[buffer.end - width]);
    }
    for (int64_t time = 0; time + width < std::ssize(peaks); ++time) {
      peaks[time] = std::max(peaks[time], peaks[time + width]);
    }
  }
  return buffers;
}

/// Buffers are placed by falling priority. The first four orders start with a kind that is hard to fit in
/// late. The last two follow time, forwards and backwards, which suits a chain of layers.
using Priority = std::tuple<int64_t, int64_t, int64_t>;
constexpr std::array<Priority (*)(const Traits&), 6> kOrders{
    [](const Traits& b) { return Priority{b.bytes, b.duration(), b.crowd}; },
    [](const Traits& b) { return Priority{b.crowd, b.duration(), b.bytes}; },
    [](const Traits& b) { return Priority{b.crowd, b.bytes, b.duration()}; },
    [](const Traits& b) { return Priority{b.duration(), b.bytes, b.crowd}; },
    [](const Traits& b) { return Priority{-b.begin, b.duration(), b.bytes}; },
    [](const Traits& b) { return Priority{b.end, b.duration(), b.bytes}; },
};

}  // namespace

std::vector<std::vector<size_t>> greedy_orders(const PackingProblem& problem) {
  const std::vector<Traits> buffers = traits_of(problem);
  std::vector<std::vector<size_t>> orders;
  for (const auto priority : kOrders) {
    std::vector<size_t>& order = orders.emplace_back(buffers.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater<>(), [&](size_t index) { return priority(buffers[index]); });
  }
  return orders;
}

Packing place_in_order(const PackingProblem& problem, std::span<const size_t> order,
                       std::span<const int64_t> given, int64_t& work) {
  Packing packing{.offsets = std::vector<int64_t>(problem.buffers.size())};
  Occupancy occupancy(problem.live.size());
  const auto place = [&](size_t index, int64_t offset) {
    const Lifetime& buffer = problem.buffers[index];
    occupancy.take(buffer, {offset, offset + buffer.bytes});
    packing.offsets[index] = offset;
    packing.arena_bytes = std::max(packing.arena_bytes, offset + buffer.bytes);
    work += kWorkPerBuffer;
  };
  for (size_t index = 0; index < given.size(); ++index) place(index, given[index]);
  for (const size_t index : order) {
    if (index < given.size()) continue;
    stop_if_cancelled();
    const std::vector<Extent> taken = occupancy.taken(problem.buffers[index]);
    work += kWorkPerExtent * std::ssize(taken);
    place(index, best_fit(taken, problem.buffers[index].bytes));
  }
  return packing;
}

}  // namespace gradplan::passes

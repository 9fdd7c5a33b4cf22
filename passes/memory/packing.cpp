#include "passes/memory/packing.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <tuple>
#include <utility>

#include "support/error.h"
#include "support/tensor_type.h"

namespace gradplan::passes {
namespace {

constexpr int64_t kMaxBytes = std::numeric_limits<int64_t>::max();
/// No new order is tried after this many extents were read. A clock would make the result vary.
constexpr int64_t kEffortLimit = 20'000'000;

/// A buffer that takes room. Its size is aligned, and its times are ranks among all the times in use.
struct Buffer : Lifetime {
  size_t index = 0;   ///< In the caller's list.
  int64_t crowd = 0;  ///< The most bytes alive at any moment of its life.

  int64_t duration() const { return end - begin; }
};

struct Problem {
  std::vector<Buffer> buffers;
  std::vector<int64_t> live;  ///< The bytes alive at each time.

  int64_t floor() const { return live.empty() ? 0 : std::ranges::max(live); }
};

Problem make_problem(std::span<const Lifetime> lifetimes, int64_t alignment) {
  internal_check(alignment > 0, "cannot align buffers to {} bytes", alignment);
  Problem problem;
  std::vector<int64_t> times;
  int64_t room = kMaxBytes - alignment;
  for (size_t index = 0; index < lifetimes.size(); ++index) {
    const auto [begin, end, bytes] = lifetimes[index];
    internal_check(begin <= end && bytes >= 0, "a buffer of {} bytes lives from {} to {}", bytes, begin, end);
    if (begin == end || bytes == 0) continue;
    user_check(bytes <= room, "the buffers add up to more than 2^63 bytes");
    problem.buffers.push_back({{begin, end, round_up(bytes, alignment)}, index});
    room -= problem.buffers.back().bytes;
    times.insert(times.end(), {begin, end});
  }
  std::ranges::sort(times);
  times.erase(std::ranges::unique(times).begin(), times.end());

  problem.live.resize(times.size());
  for (Buffer& buffer : problem.buffers) {
    buffer.begin = std::ranges::lower_bound(times, buffer.begin) - times.begin();
    buffer.end = std::ranges::lower_bound(times, buffer.end) - times.begin();
    problem.live[buffer.begin] += buffer.bytes;
    problem.live[buffer.end] -= buffer.bytes;
  }
  for (size_t time = 1; time < times.size(); ++time) problem.live[time] += problem.live[time - 1];
  return problem;
}

void measure_crowds(Problem& problem) {
  // After each round, peaks[t] is the most bytes alive in the `width` times from t. Two such windows cover a
  // life.
  std::vector<int64_t> peaks = problem.live;
  for (int64_t width = 1; width < std::ssize(peaks); width *= 2) {
    for (Buffer& buffer : problem.buffers) {
      if (buffer.duration() / width == 1)
        buffer.crowd = std::max(peaks[buffer.begin], peaks[buffer.end - width]);
    }
    for (int64_t time = 0; time + width < std::ssize(peaks); ++time) {
      peaks[time] = std::max(peaks[time], peaks[time + width]);
    }
  }
}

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

  void take(const Buffer& buffer, Extent extent) {
    visit(buffer, [&](Node& node, bool covered) {
      node.sometime.insert(extent);
      if (covered) node.throughout.insert(extent);
    });
  }

  /// What is taken at some time in the buffer's life, by rising `low`. The extents may overlap.
  std::vector<Extent> taken(const Buffer& buffer) {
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
  void visit(const Buffer& buffer, const Action& action) {
    visit(buffer, action, 1, 0, static_cast<int64_t>(leaves_));
  }

  template <class Action>
  void visit(const Buffer& buffer, const Action& action, size_t node, int64_t begin, int64_t end) {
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

/// Adds the number of extents that it reads to `effort`.
Packing place_in_order(const Problem& problem, size_t count, int64_t& effort) {
  Packing packing{.offsets = std::vector<int64_t>(count)};
  Occupancy occupancy(problem.live.size());
  for (const Buffer& buffer : problem.buffers) {
    const std::vector<Extent> taken = occupancy.taken(buffer);
    effort += std::ssize(taken);
    const int64_t offset = best_fit(taken, buffer.bytes);
    occupancy.take(buffer, {offset, offset + buffer.bytes});
    packing.offsets[buffer.index] = offset;
    packing.arena_bytes = std::max(packing.arena_bytes, offset + buffer.bytes);
  }
  return packing;
}

/// Buffers are placed by falling priority. The first four orders start with a kind that is hard to fit in
/// late. The last two follow time, forwards and backwards, which suits a chain of layers.
using Priority = std::tuple<int64_t, int64_t, int64_t>;
constexpr std::array<Priority (*)(const Buffer&), 6> kOrders{
    [](const Buffer& b) { return Priority{b.bytes, b.duration(), b.crowd}; },
    [](const Buffer& b) { return Priority{b.crowd, b.duration(), b.bytes}; },
    [](const Buffer& b) { return Priority{b.crowd, b.bytes, b.duration()}; },
    [](const Buffer& b) { return Priority{b.duration(), b.bytes, b.crowd}; },
    [](const Buffer& b) { return Priority{-b.begin, b.duration(), b.bytes}; },
    [](const Buffer& b) { return Priority{b.end, b.duration(), b.bytes}; },
};

}  // namespace

Packing pack(std::span<const Lifetime> buffers, int64_t alignment) {
  Problem problem = make_problem(buffers, alignment);
  measure_crowds(problem);
  Packing best{.arena_bytes = kMaxBytes};
  int64_t effort = 0;
  for (const auto priority : kOrders) {
    std::ranges::sort(problem.buffers, [&](const Buffer& a, const Buffer& b) {
      return std::pair(priority(b), a.index) < std::pair(priority(a), b.index);
    });
    Packing packing = place_in_order(problem, buffers.size(), effort);
    if (packing.arena_bytes < best.arena_bytes) best = std::move(packing);
    if (best.arena_bytes == problem.floor() || effort > kEffortLimit) break;
  }
  return best;
}

int64_t live_bytes(std::span<const Lifetime> buffers, int64_t alignment) {
  return make_problem(buffers, alignment).floor();
}

}  // namespace gradplan::passes

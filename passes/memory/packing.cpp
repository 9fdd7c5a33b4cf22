#include "passes/memory/packing.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "passes/memory/greedy_packing.h"
#include "passes/memory/skyline_search.h"
#include "support/error.h"
#include "support/tensor_type.h"

namespace gradplan::passes {
namespace {

constexpr int64_t kMaxTotalBytes = int64_t{1} << 61;
/// The search takes only as many buffers as leave it the work for this many descents.
constexpr int64_t kMinDescents = 12;
constexpr int64_t kDescentsPerAttempt = 2;
/// Its memory grows with the square of this.
constexpr size_t kMaxSearchedBuffers = 1500;
/// Attempts aim in turn at these points between what may be possible and what has been reached.
constexpr std::array kAims{0.0, 0.7, 0.4, 0.7, 0.9};

/// The buffers that take room, largest first, and the place of each in the caller's list.
std::pair<std::vector<Lifetime>, std::vector<size_t>> select_and_align(std::span<const Lifetime> buffers,
                                                                       int64_t alignment) {
  internal_check(alignment > 0, "cannot align buffers to {} bytes", alignment);
  std::vector<size_t> places;
  int64_t room = kMaxTotalBytes - alignment;
  for (size_t place = 0; place < buffers.size(); ++place) {
    const auto [begin, end, bytes] = buffers[place];
    internal_check(begin <= end && bytes >= 0, "a buffer of {} bytes lives from {} to {}", bytes, begin, end);
    if (begin == end || bytes == 0) continue;
    user_check(bytes <= room, "the buffers add up to more than 2^61 bytes");
    room -= round_up(bytes, alignment);
    places.push_back(place);
  }
  std::ranges::stable_sort(places, std::greater<>(), [&](size_t place) { return buffers[place].bytes; });
  std::vector<Lifetime> selected;
  selected.reserve(places.size());
  for (const size_t place : places)
    selected.push_back({buffers[place].begin, buffers[place].end, round_up(buffers[place].bytes, alignment)});
  return {selected, places};
}

class Packer {
 public:
  Packer(const PackingProblem& problem, const PackingEffort& effort)
      : problem_(problem),
        orders_(greedy_orders(problem)),
        work_limit_(effort.work),
        enough_(std::max(
            effort.enough_bytes,
            problem.floor + static_cast<int64_t>(effort.enough_waste * static_cast<double>(problem.floor)))) {
  }

  Packing run() && {
    for (const std::vector<size_t>& order : orders_) {
      keep_if_better(place_in_order(problem_, order, {}, work_));
      if (is_done()) return std::move(best_);
    }
    search(largest_buffers());
    return std::move(best_);
  }

 private:
  bool is_done() const { return best_.arena_bytes <= enough_ || work_ >= work_limit_; }

  void keep_if_better(Packing packing) {
    if (packing.arena_bytes < best_.arena_bytes) best_ = std::move(packing);
  }

  /// As many as the search can afford.
  PackingProblem largest_buffers() const {
    const std::span<const Lifetime> all = problem_.buffers;
    for (size_t count = std::min(all.size(), kMaxSearchedBuffers);; count -= 1 + count / 8) {
      PackingProblem largest({all.begin(), all.begin() + static_cast<int64_t>(count)});
      if (count == 1 || SkylineSearch::work_of_one_descent(largest) <= work_limit_ / kMinDescents)
        return largest;
    }
  }

  /// Packs the largest buffers by search, and then fits the others around them.
  void search(const PackingProblem& largest) {
    int64_t unit = 0;  // Every offset is a multiple of this.
    for (const Lifetime& buffer : largest.buffers) unit = std::gcd(unit, buffer.bytes);
    const int64_t attempt_work = kDescentsPerAttempt * SkylineSearch::work_of_one_descent(largest);
    SkylineSearch search(largest);
    int64_t least = largest.floor;
    for (size_t round = 0; !is_done() && least < best_.arena_bytes; ++round) {
      const int64_t from = std::max(least, largest.floor + enough_ - problem_.floor);
      const auto gap = static_cast<double>(std::max<int64_t>(best_.arena_bytes - from, 0));
      const int64_t capacity = (from + static_cast<int64_t>(kAims[round % kAims.size()] * gap)) / unit * unit;
      const auto outcome = search.attempt(capacity, work_, std::min(work_limit_, work_ + attempt_work));
      if (outcome == SkylineSearch::Outcome::impossible) least = capacity + unit;
      if (outcome == SkylineSearch::Outcome::packed)
        keep_if_better(place_in_order(problem_, orders_[0], search.offsets(), work_));
    }
  }

  const PackingProblem& problem_;
  std::vector<std::vector<size_t>> orders_;
  int64_t work_ = 0;
  int64_t work_limit_;
  int64_t enough_;
  Packing best_{.arena_bytes = std::numeric_limits<int64_t>::max()};
};

}  // namespace

Packing pack(std::span<const Lifetime> buffers, int64_t alignment, const PackingEffort& effort) {
  const auto [selected, places] = select_and_align(buffers, alignment);
  const PackingProblem problem(selected);
  const Packing found = Packer(problem, effort).run();
  Packing packing{std::vector<int64_t>(buffers.size()), found.arena_bytes};
  for (size_t index = 0; index < places.size(); ++index)
    packing.offsets[places[index]] = found.offsets[index];
  return packing;
}

int64_t live_bytes(std::span<const Lifetime> buffers, int64_t alignment) {
  return PackingProblem(select_and_align(buffers, alignment).first).floor;
}

}  // namespace gradplan::passes

#include "passes/memory/skyline_search.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace gradplan::passes {
namespace {

constexpr int64_t kWall = std::numeric_limits<int64_t>::max();
constexpr int64_t kWorkPerItem = 16;
constexpr int64_t kWorkPerState = 200;
constexpr double kBlameKept = 0.7;
/// How much a buffer is preferred for each end of the valley that it reaches.
constexpr double kFlushBonus = 2.7;
constexpr double kNoise = 0.65;

uint64_t scramble(uint64_t bits) {
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 31)) * 0x9e3779b97f4a7c15;
  return bits ^ (bits >> 31);
}

}  // namespace

SkylineSearch::SkylineSearch(const PackingProblem& problem)
    : offsets_(problem.buffers.size()),
      preferences_(problem.buffers.size()),
      blame_(problem.live.size()),
      skyline_(problem.live.size()),
      loads_(problem.live.size()),
      counts_(problem.live.size() + 1) {
  for (const auto& [begin, end, bytes] : problem.buffers)
    items_.push_back({{static_cast<int32_t>(begin), static_cast<int32_t>(end)}, 2 * bytes, 0, items_.size()});
}

int64_t SkylineSearch::work_of_one_descent(const PackingProblem& problem) {
  int64_t first_state = kWorkPerState;
  for (const Lifetime& buffer : problem.buffers) first_state += kWorkPerItem + buffer.end - buffer.begin;
  return first_state * (std::ssize(problem.buffers) + 1) / 2;
}

SkylineSearch::Outcome SkylineSearch::attempt(int64_t capacity, int64_t& work, int64_t work_limit) {
  // In turn, the longest buffers go first, the largest in area, and the largest in bytes.
  const int64_t turn = attempts_++ % 3;
  for (const Item& item : items_) {
    const double noise = 1 + kNoise * static_cast<double>(random_() >> 11) * 0x1p-53;
    preferences_[item.index] = noise * (turn == 2 ? 1 : item.span.end - item.span.begin) *
                               static_cast<double>(turn == 0 ? 1 : item.height);
  }
  for (double& blame : blame_) blame *= kBlameKept;
  ceiling_ = 2 * capacity;
  work_left_ = work_limit - work;
  const Outcome outcome = solve(items_);
  work = work_limit - work_left_;
  return outcome;
}

/// The items once the skyline in `span` has risen to `level`.
SkylineSearch::Items SkylineSearch::lifted(const Items& items, Span span, Level level, const Item* placed) {
  const auto below =
      std::ranges::partition_point(items, [&](const Item& item) { return item.lowest >= level; });
  Items next;
  next.reserve(items.size());
  next.insert(next.end(), items.begin(), below);
  for (const Item& item : std::span(below, items.end())) {
    if (item.span.meets(span) && &item != placed) next.emplace_back(item).lowest = level;
  }
  std::copy_if(below, items.end(), std::back_inserter(next),
               [&](const Item& item) { return !item.span.meets(span); });
  return next;
}

SkylineSearch::Outcome SkylineSearch::solve(const Items& items) {
  if (items.empty()) return Outcome::packed;
  if (work_left_ < 0) return Outcome::gave_up;
  work_left_ -= kWorkPerState + kWorkPerItem * std::ssize(items);
  Span whole = items[0].span;
  uint64_t hash = 0;
  for (const Item& item : items) {
    whole = {std::min(whole.begin, item.span.begin), std::max(whole.end, item.span.end)};
    hash += scramble(item.lowest * items_.size() + item.index + 1);
  }
  const auto known = refuted_.find(hash);
  if ((known != refuted_.end() && known->second >= ceiling_) || !survey(items, whole))
    return Outcome::impossible;

  std::vector<Span> parts = parts_of(items, whole);
  const Outcome outcome =
      parts.size() > 1 ? solve_apart(items, std::move(parts)) : solve_joined(items, whole);
  if (outcome == Outcome::impossible) refuted_[hash] = ceiling_;
  return outcome;
}

/// Finds the skyline, which at each time is as low as its lowest item. False if the items that cannot go
/// below some level do not fit above it.
bool SkylineSearch::survey(const Items& items, Span whole) {
  Level* const loads = loads_.data();
  Level* const skyline = skyline_.data();
  std::fill(loads + whole.begin, loads + whole.end, 0);
  for (const auto [span, height, lowest, index] : items) {
    work_left_ -= span.end - span.begin;
    const Level room = ceiling_ - lowest;
    for (int32_t time = span.begin; time < span.end; ++time) {
      skyline[time] = lowest;
      loads[time] += height;
      if (loads[time] <= room) continue;
      blame_[time] += 1;
      return false;
    }
  }
  return true;
}

/// The stretches of time that have items, and that no item joins.
std::vector<SkylineSearch::Span> SkylineSearch::parts_of(const Items& items, Span whole) {
  std::fill(counts_.begin() + whole.begin, counts_.begin() + whole.end + 1, 0);
  for (const Item& item : items) {
    ++counts_[item.span.begin + 1];
    --counts_[item.span.end];
  }
  std::vector<Span> parts;
  int32_t crossing = 0;
  for (Span part{whole.begin, whole.begin + 1}; part.end <= whole.end; ++part.end) {
    crossing += counts_[part.end];
    if (crossing > 0) continue;
    if (loads_[part.begin] > 0) parts.push_back(part);
    part.begin = part.end;
  }
  return parts;
}

SkylineSearch::Outcome SkylineSearch::solve_apart(const Items& items, std::vector<Span> parts) {
  std::ranges::stable_sort(parts, std::greater<>(), [&](Span part) {
    return *std::max_element(blame_.begin() + part.begin, blame_.begin() + part.end);
  });
  for (const Span part : parts) {
    Items within;
    std::ranges::copy_if(items, std::back_inserter(within),
                         [&](const Item& item) { return part.holds(item.span); });
    work_left_ -= std::ssize(items);
    if (const Outcome outcome = solve(within); outcome != Outcome::packed) return outcome;
  }
  return Outcome::packed;
}

SkylineSearch::Outcome SkylineSearch::solve_joined(const Items& items, Span whole) {
  const std::vector<Valley> valleys = valleys_of(whole);
  for (const Valley& valley : valleys) {
    if (valley.floor % 2 == 1) return flood(items, valley);
  }
  if (valleys[0].span == whole) {
    // What lives throughout may as well go at the bottom.
    for (const Item& item : items) {
      if (item.span == whole) return place(items, item);
    }
  }
  return branch(items, choose(items, whole, valleys));
}

std::vector<SkylineSearch::Valley> SkylineSearch::valleys_of(Span whole) const {
  std::vector<Valley> valleys;
  for (Span flat{whole.begin, whole.begin + 1}; flat.end <= whole.end; ++flat.end) {
    const Level floor = skyline_[flat.begin];
    const Level right = flat.end < whole.end ? skyline_[flat.end] : kWall;
    if (right == floor) continue;
    const Level rim = std::min(right, flat.begin > whole.begin ? skyline_[flat.begin - 1] : kWall);
    if (rim > floor) valleys.push_back({flat, floor, rim});
    flat.begin = flat.end;
  }
  return valleys;
}

/// Nothing is to lie on the valley's floor, so it is lost up to its rim. If an item would fit in what is
/// lost, another branch has it there, and this one is needless.
SkylineSearch::Outcome SkylineSearch::flood(const Items& items, const Valley& valley) {
  const bool is_needless = std::ranges::any_of(items, [&](const Item& item) {
    return valley.span.holds(item.span) && valley.floor - 1 + item.height <= valley.rim;
  });
  return is_needless ? Outcome::impossible : solve(lifted(items, valley.span, valley.rim));
}

/// A time that leaves no choice, or else the one with the fewest options for its blame.
SkylineSearch::Choice SkylineSearch::choose(const Items& items, Span whole,
                                            const std::vector<Valley>& valleys) {
  std::fill(counts_.begin() + whole.begin, counts_.begin() + whole.end + 1, 0);
  Level least_height = kWall;
  for (const auto& [span, height, lowest, index] : items) {
    least_height = std::min(least_height, height);
    if (lowest != skyline_[span.begin] || lowest != skyline_[span.end - 1]) continue;
    ++counts_[span.begin];
    --counts_[span.end];
  }
  std::partial_sum(counts_.begin() + whole.begin, counts_.begin() + whole.end, counts_.begin() + whole.begin);

  Choice best;
  double best_score = std::numeric_limits<double>::infinity();
  for (const Valley& valley : valleys) {
    const Level least_gap = std::min(valley.rim - valley.floor, least_height);
    for (int32_t time = valley.span.begin; time < valley.span.end; ++time) {
      const Choice choice{valley, time, valley.floor + least_gap + loads_[time] <= ceiling_};
      const int32_t options = counts_[time] + (choice.may_leave_gap ? 1 : 0);
      if (options <= 1) return choice;
      const double score = options / (1 + blame_[time]);
      if (score >= best_score) continue;
      best = choice;
      best_score = score;
    }
  }
  return best;
}

SkylineSearch::Outcome SkylineSearch::branch(const Items& items, const Choice& choice) {
  const Valley& valley = choice.valley;
  const Span moment{choice.time, choice.time + 1};
  std::vector<const Item*> options;
  for (const Item& item : items) {
    if (item.lowest != valley.floor || !item.span.meets(moment)) continue;
    const auto is_twin = [&](const Item* other) {
      return other->span == item.span && other->height == item.height;
    };
    if (std::ranges::none_of(options, is_twin)) options.push_back(&item);
  }
  work_left_ -= std::ssize(options) * std::ssize(options);
  std::ranges::stable_sort(options, std::greater<>(), [&](const Item* item) {
    return preferences_[item->index] * (item->span.begin == valley.span.begin ? kFlushBonus : 1) *
           (item->span.end == valley.span.end ? kFlushBonus : 1);
  });
  for (const Item* item : options) {
    if (const Outcome outcome = place(items, *item); outcome != Outcome::impossible) return outcome;
  }
  return choice.may_leave_gap ? solve(lifted(items, moment, valley.floor + 1)) : Outcome::impossible;
}

SkylineSearch::Outcome SkylineSearch::place(const Items& items, const Item& item) {
  offsets_[item.index] = item.lowest / 2;
  return solve(lifted(items, item.span, item.lowest + item.height, &item));
}

}  // namespace gradplan::passes

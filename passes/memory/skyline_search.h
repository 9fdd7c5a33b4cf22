#pragma once

#include <optional>
#include <random>
#include <unordered_map>

#include "passes/memory/packing_problem.h"

namespace gradplan::passes {

/// An exact search for a packing within a capacity, in short attempts that learn from each other.
///
/// Picture time running across and offsets upwards. If there is a packing, there is one in which every buffer
/// rests on another or on the ground, and that can be built from the bottom up. So the search picks a time in
/// a valley of the skyline, and tries each buffer that could lie on the valley's floor there, and then none.
/// It backs up once the buffers left at some time cannot fit above the skyline, and it solves stretches of
/// time that no buffer joins one by one. Later attempts start with the times at which earlier ones failed,
/// and skip the states that those refuted.
class SkylineSearch {
 public:
  enum class Outcome : uint8_t { packed, impossible, gave_up };

  explicit SkylineSearch(const PackingProblem& problem);

  /// About the work of an attempt that never backs up.
  static int64_t work_of_one_descent(const PackingProblem& problem);

  /// Adds its steps to `work`, and gives up when that passes `work_limit`.
  Outcome attempt(int64_t capacity, int64_t& work, int64_t work_limit);
  /// What an attempt that has just packed found.
  const std::vector<int64_t>& offsets() const { return offsets_; }

 private:
  /// Twice an offset. One more means "somewhere above that offset", where the search has left a gap.
  using Level = int64_t;

  /// The times begin <= t < end.
  struct Span {
    int32_t begin = 0;
    int32_t end = 0;

    bool meets(Span other) const { return begin < other.end && other.begin < end; }
    bool holds(Span other) const { return begin <= other.begin && other.end <= end; }
    bool operator==(const Span&) const = default;
  };

  /// A buffer that has no place yet.
  struct Item {
    Span span;
    Level height = 0;
    Level lowest = 0;  ///< The skyline's highest point within its span.
    size_t index = 0;
  };
  using Items = std::vector<Item>;  ///< By falling `lowest`.

  /// A flat stretch of the skyline that is lower than both of its neighbours.
  struct Valley {
    Span span;
    Level floor = 0;
    Level rim = 0;  ///< The lower neighbour.
  };

  /// Where to branch.
  struct Choice {
    Valley valley;
    int32_t time = 0;
    bool may_leave_gap = false;
  };

  static Items lifted(const Items& items, Span span, Level level, const Item* placed = nullptr);

  Outcome solve(const Items& items);
  Outcome solve_apart(const Items& items, std::vector<Span> parts);
  Outcome solve_joined(const Items& items, Span whole);
  Outcome flood(const Items& items, const Valley& valley);
  Outcome branch(const Items& items, const Choice& choice);
  Outcome place(const Items& items, const Item& item);

  bool survey(const Items& items, Span whole);
  std::vector<Span> parts_of(const Items& items, Span whole);
  std::vector<Valley> valleys_of(Span whole) const;
  Choice choose(const Items& items, Span whole, const std::vector<Valley>& valleys);

  Items items_;
  std::vector<int64_t> offsets_;
  std::vector<double> preferences_;  ///< For each buffer, in this attempt.
  std::vector<double> blame_;        ///< For each time: its failures, of which older ones count less.
  std::unordered_map<uint64_t, Level> refuted_;  ///< By a state's hash: the highest ceiling that it failed.
  std::mt19937_64 random_;
  int64_t attempts_ = 0;
  Level ceiling_ = 0;
  int64_t work_left_ = 0;

  // For each time. Every state writes these anew.
  std::vector<Level> skyline_;
  std::vector<Level> loads_;  ///< The heights of the items, added up.
  std::vector<int32_t> counts_;
};

}  // namespace gradplan::passes

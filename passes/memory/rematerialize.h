#pragma once

#include "passes/memory/timeline.h"

namespace gradplan::passes {

/// Trades time for memory, step by step. Each step makes the choice that frees the most around the peak for
/// the time that it costs: to drop a tensor and compute it again, to park it, or to run a loop in a smaller
/// mode.
///
/// The steps do not depend on any budget, so a larger budget never gives a slower schedule.
class Rematerializer {
 public:
  /// A point on the way, with a lower peak than the one before.
  struct Rung {
    int64_t peak_bytes = 0;
    double time = 0;
    size_t steps = 0;
  };

  /// It adds at most `max_share` to the time, and drops no tensor smaller than `min_bytes`.
  Rematerializer(TaskGraph graph, double max_share, int64_t min_bytes);
  Rematerializer(const Rematerializer&) = delete;
  Rematerializer& operator=(const Rematerializer&) = delete;

  /// The first recomputes nothing.
  const std::vector<Rung>& rungs() const { return rungs_; }
  /// The choices of a rung, less those that its peak turns out not to need.
  Choices choices_for(size_t rung) const;
  Timeline play(const Choices& choices) const;
  const TaskGraph& graph() const { return graph_; }

 private:
  struct Step {
    Ids dropped;
    int32_t turn = 0;
    int32_t tightened = -1;  ///< A task that goes to its next mode.
    double time = 0;
    bool parks = false;  ///< The one tensor that it drops.
  };

  static void take(const Step& step, Choices& choices);
  static void undo(const Step& step, Choices& choices);
  Choices no_choices() const;
  bool may_repeat_after(int32_t task, int32_t turn) const;
  std::vector<Step> candidates(const Timeline& now, const Choices& choices) const;
  Step drop(int32_t tensor, int32_t turn, const std::vector<bool>& is_alive, const Timeline& now,
            const Choices& choices, int64_t kept_bytes) const;
  int64_t room_to_park(const Choices& choices) const;
  void descend(double max_share);

  TaskGraph graph_;
  Ids order_;
  Ids turns_;  ///< By task.
  int64_t min_bytes_;
  std::vector<Step> steps_;
  std::vector<Rung> rungs_;
};

}  // namespace gradplan::passes

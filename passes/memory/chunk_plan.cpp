#include "passes/memory/chunk_plan.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <queue>
#include <ranges>
#include <utility>

#include "ir/pauses.h"
#include "ir/regions.h"
#include "passes/cost.h"
#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// Values this much smaller than the seed are computed before the loops, if they can be. Then a small sum,
// such as a count of the labels, does not end a phase.
constexpr double kSmallShare = 1.0 / 64;
// A loop must save the first share of the peak, and its chunks need be no smaller than the second.
constexpr double kWorthwhileShare = 1.0 / 8;
constexpr double kFinestShare = 1.0 / 32;
constexpr int64_t kMaxTrips = 256;
// Between two axes, 1% of time counts as this many percent of the memory saved.
constexpr double kTimeWeight = 10;
// A chunk may fill only this share of the cache, since several are alive at once.
constexpr double kChunkShareOfCache = 0.35;
// A smaller gain is within the error of the estimate.
constexpr double kMinSpeedGain = 0.08;
// Each trip reads a whole operand and prepares it; and reads, adds to and writes a partial result.
constexpr double kPassesOverWhole = 2;
constexpr double kPassesOverPartial = 3;

using Positions = std::vector<int32_t>;

}  // namespace

/// The making of one plan. An op goes by its position in the block.
class ChunkPlanner::Attempt {
 public:
  explicit Attempt(ChunkPlanner& planner)
      : planner_(planner),
        context_(planner.context_),
        effort_(context_.settings.memory),
        nodes_(planner.nodes_),
        states_(nodes_.size()) {}

  ChunkPlan plan(int32_t seed, const Dimension& dimension) {
    spread_cut(seed, dimension);
    drop_small_sources(nodes_[seed].bytes * kSmallShare);
    for (const int32_t position : reached_) {
      const Dimension* cut = states_[position].cut;
      if (cut != nullptr && cut->result_axis != kWhole)
        planner_.nodes_[position].cut_axes |= 1U << cut->result_axis;
    }
    assign_phases();
    anchor_tied_sums();
    find_results();
    for (Phase& phase : phases_) choose_trips(phase);
    if (worth_ == 0) return {};
    anchor_unchunked_values();
    find_results();
    return finished_plan();
  }

 private:
  struct Phase {
    int64_t trips = 1;
    Positions ops;
    Positions results;  ///< Ascending, as are the ops.

    bool hands_on(int32_t position) const { return std::ranges::binary_search(results, position); }
  };

  struct State {
    const Dimension* cut = nullptr;
    double repeat_time = 0;  ///< To compute it again from the anchors.
    int32_t first_phase = 0;
    int32_t last_use = 0;  ///< Within the phase that is being tallied.
    bool is_in_loop = false;
    bool is_anchor = false;  ///< A later phase reads it, since it takes too long to compute again.
  };

  bool is_partial(int32_t position) const { return states_[position].cut->result_axis == kWhole; }

  /// As ChunkPlan::flows().
  bool flows(int32_t user, size_t index) const {
    const int64_t axis = states_[user].cut->operand_axes[index];
    const int32_t source = nodes_[user].uses[index].source;
    return axis != kWhole && source >= 0 && states_[source].cut != nullptr &&
           states_[source].cut->result_axis == axis;
  }

  template <class Predicate>
  void try_to_cut(int32_t position, const Predicate& matches) {
    if (position < 0 || states_[position].cut != nullptr) return;
    for (const Dimension& each : planner_.described(position).dimensions) {
      if (!matches(each)) continue;
      const int64_t parts = each.parts == parts_ ? parts_ : std::gcd(parts_, each.parts);
      if (parts < 2) continue;
      parts_ = parts;
      states_[position].cut = &each;
      reached_.push_back(position);
      return;
    }
  }

  void spread_cut(int32_t seed, const Dimension& dimension) {
    try_to_cut(seed, [&](const Dimension& each) { return each.result_axis == dimension.result_axis; });
    for (size_t next = 0; next < reached_.size();) {
      const int32_t position = reached_[next++];
      const Node& node = nodes_[position];
      const Dimension& own = *states_[position].cut;
      for (size_t i = 0; i < node.uses.size(); ++i) {
        if (own.operand_axes[i] != kWhole)
          try_to_cut(node.uses[i].source,
                     [&](const Dimension& each) { return each.result_axis == own.operand_axes[i]; });
      }
      if (own.result_axis == kWhole || node.uses.empty()) continue;
      for (const int32_t user : node.users) {
        const std::vector<Use>& uses = nodes_[user].uses;
        try_to_cut(user, [&](const Dimension& each) {
          return each.operand_axes[std::ranges::find(uses, position, &Use::source) - uses.begin()] ==
                 own.result_axis;
        });
      }
    }
  }

  void drop_small_sources(double small_bytes) {
    for (int32_t position = 0; position < std::ssize(nodes_); ++position) {
      State& state = states_[position];
      if (state.cut == nullptr) continue;
      const Node& node = nodes_[position];
      state.is_in_loop = !node.is_free && !is_partial(position) && node.bytes > small_bytes;
      for (size_t i = 0; i < node.uses.size(); ++i)
        state.is_in_loop |= flows(position, i) && states_[node.uses[i].source].is_in_loop;
      // A free op costs nothing to copy into the loops, and is there already for the ops outside.
      if (!state.is_in_loop && !node.is_free) state.cut = nullptr;
    }
  }

  /// Also finds the anchors.
  void assign_phases() {
    for (int32_t position = 0; position < std::ssize(nodes_); ++position) {
      const Node& node = nodes_[position];
      State& state = states_[position];
      double time = node.time;
      double read = 0;
      double read_by_it_alone = 0;
      if (node.pause >= 0) state.first_phase = states_[node.pause].first_phase;
      for (size_t i = 0; i < node.uses.size(); ++i) {
        const int32_t source = node.uses[i].source;
        if (source < 0) continue;
        const State& from = states_[source];
        const bool is_chunked = state.is_in_loop && flows(position, i);
        state.first_phase =
            std::max(state.first_phase, from.first_phase + (!is_chunked && from.is_in_loop ? 1 : 0));
        if (is_chunked && !from.is_anchor) time += from.repeat_time;
        if (is_chunked && from.is_anchor) read += nodes_[source].bytes;
        if (is_chunked && from.is_anchor && nodes_[source].users.size() == 1)
          read_by_it_alone += nodes_[source].bytes;
      }
      if (!state.is_in_loop) continue;
      state.repeat_time = time + std::max(read - node.bytes, 0.0) * context_.settings.traits.byte_time;
      const double wide_bytes = std::max(node.bytes, 4.0 * static_cast<double>(node.op->type().elements()));
      state.is_anchor =
          is_partial(position) || node.tests_tie || state.repeat_time > effort_.recompute_price * wide_bytes;
      // A pool's choice of tap takes less room than anything that it was found from.
      state.is_anchor |= node.op->is(kConvert) && node.op->type().dtype == DType::u8 && node.is_stored;
      // A sum of products takes less room than its terms.
      state.is_anchor |= effort_.cuts_finely && read_by_it_alone > node.bytes;
      if (state.first_phase >= std::ssize(phases_)) phases_.resize(state.first_phase + 1);
    }
  }

  /// Unless one phase both picks and compares.
  void anchor_tied_sums() {
    const auto state_of = [&](const Op* op) -> State& { return states_[context_.positions[*op]]; };
    for (const Tie& tie : planner_.ties_) {
      const State& test = state_of(tie.test);
      if (test.is_in_loop && tie.pick != nullptr && state_of(tie.pick).is_in_loop &&
          state_of(tie.pick).first_phase == test.first_phase)
        continue;
      for (const Op* sum : tie.sums) state_of(sum).is_anchor = true;
    }
  }

  /// Works back from the last phase, since what a phase hands on is what later ones and the other ops need.
  void find_results() {
    std::vector<Positions> results(phases_.size());
    const auto hand_on = [&](int32_t source) {
      // A broadcast also stays outside the loop, where it takes no memory and a scatter can see its rows.
      while (source >= 0 && nodes_[source].op->is(kBroadcast) && !nodes_[source].is_stored)
        source = nodes_[source].uses[0].source;
      if (source >= 0 && states_[source].is_in_loop) results[states_[source].first_phase].push_back(source);
    };
    for (size_t position = 0; position < nodes_.size(); ++position) {
      if (states_[position].is_in_loop) continue;
      for (const Use& use : nodes_[position].uses) hand_on(use.source);
    }
    for (int64_t index = std::ssize(phases_) - 1; index >= 0; --index) {
      stop_if_cancelled();
      Phase& phase = phases_[index];
      phase.results = results[index];
      std::ranges::sort(phase.results);
      phase.results.erase(std::ranges::unique(phase.results).begin(), phase.results.end());
      for (std::priority_queue pending(phase.results.begin(), phase.results.end()); !pending.empty();) {
        const int32_t position = pending.top();
        pending.pop();
        if (!phase.ops.empty() && phase.ops.back() == position) continue;
        phase.ops.push_back(position);
        for (size_t i = 0; i < nodes_[position].uses.size(); ++i) {
          const int32_t source = nodes_[position].uses[i].source;
          if (flows(position, i) && (states_[source].first_phase == index || !states_[source].is_anchor)) {
            pending.push(source);
          } else {
            hand_on(source);
          }
        }
      }
      std::ranges::reverse(phase.ops);
    }
  }

  /// What a phase takes, if it is not a loop.
  struct Tally {
    double time = 0;
    double trip_time = 0;  ///< What each further trip would add.
    double handed_on = 0;  ///< Bytes.
    double inside = 0;     ///< The most bytes that it stores for itself at once.
  };

  void find_last_uses(const Phase& phase) {
    for (const int32_t position : phase.ops) states_[position].last_use = 0;
    for (const int32_t position : std::views::reverse(phase.ops)) {
      // A value that is not stored keeps its operands until its own last use.
      const int32_t needed = nodes_[position].is_stored ? position : states_[position].last_use;
      for (const Use& use : nodes_[position].uses) {
        if (use.source >= 0) states_[use.source].last_use = std::max(states_[use.source].last_use, needed);
      }
    }
  }

  Tally tally(const Phase& phase) {
    const TargetTraits& traits = context_.settings.traits;
    find_last_uses(phase);
    // The ops after the last contraction are its epilogue, so its result takes no memory anyway.
    int32_t last_contraction = -1;
    for (const int32_t position : phase.ops)
      last_contraction = nodes_[position].is_contraction ? position : last_contraction;
    std::map<int32_t, double> freed;
    double alive = 0;
    Tally sums;
    for (const int32_t position : phase.ops) {
      for (; !freed.empty() && freed.begin()->first < position; freed.erase(freed.begin()))
        alive -= freed.begin()->second;
      const Node& node = nodes_[position];
      sums.time += node.time + (node.is_stored ? 2 * move_time(node.bytes, traits) : 0);
      sums.trip_time += node.is_stored ? traits.launch_time : 0;
      if (is_partial(position)) {
        sums.trip_time += kPassesOverPartial * move_time(node.bytes, traits);
      } else if (phase.hands_on(position)) {
        sums.handed_on += node.is_stored ? node.bytes : 2 * node.bytes;
      } else if (node.is_stored && position != last_contraction) {
        alive += node.bytes;
        sums.inside = std::max(sums.inside, alive);
        freed[states_[position].last_use] += node.bytes;
      }
      for (size_t i = 0; node.is_contraction && i < node.uses.size(); ++i) {
        if (states_[position].cut->operand_axes[i] == kWhole)
          sums.trip_time += kPassesOverWhole * move_time(bytes_of(node.uses[i].value), traits);
      }
    }
    return sums;
  }

  /// The time that is saved on values that only fit in cache as chunks. Most of a contraction's result never
  /// leaves its tile anyway.
  double cache_gain(const Phase& phase, double trips) const {
    const TargetTraits& traits = context_.settings.traits;
    double gain = 0;
    for (const int32_t position : phase.ops) {
      const Node& node = nodes_[position];
      const double bytes = node.bytes;
      if (!node.is_stored || node.is_contraction || is_partial(position) ||
          bytes / trips > traits.cache_bytes * kChunkShareOfCache || phase.hands_on(position))
        continue;
      gain += kPassesOverPartial * (move_time(bytes, traits) - trips * move_time(bytes / trips, traits));
    }
    return gain;
  }

  /// Whether to consider a count that does not divide: under a budget, where none near it does. What lies
  /// past the end must be easy to keep out of the sums.
  bool may_end_short(const Phase& phase, int64_t trips) const {
    if (effort_.min_bytes > 0 || !std::has_single_bit(static_cast<uint64_t>(trips)) ||
        (trips - 1) * ceil_div(parts_, trips) >= parts_)
      return false;
    for (int64_t count = trips; count < 2 * trips; ++count) {
      if (parts_ % count == 0) return false;
    }
    return std::ranges::all_of(phase.ops, [&](int32_t position) {
      const Op& op = *nodes_[position].op;
      const Dimension& cut = *states_[position].cut;
      const auto fits = [&](Value operand) { return operand.type().elements() <= INT32_MAX / 2; };
      if (!fits(op.result()) || !std::ranges::all_of(op.operands, fits)) return false;
      if (nodes_[position].is_contraction) return op.is(kDot) || cut.operand_axes[0] != 1;
      return !is_partial(position) || op.is(kReduceSum) || op.is(kReduceMax) || op.is(kReduceMin);
    });
  }

  /// The fastest number of trips, or more if that saves a good share of the peak for little time.
  void choose_trips(Phase& phase) {
    // Maps and reductions alone mostly share one kernel's tiles, so only a budget makes a loop worthwhile.
    const auto contracts = [&](int32_t position) { return nodes_[position].is_contraction; };
    if (effort_.min_bytes > 0 && std::ranges::none_of(phase.ops, contracts)) return;
    const Tally sums = tally(phase);
    const double inside = sums.inside;
    // A loop's results are alive from its first trip, so they can no longer reuse the memory of dead values.
    const double saved = inside - std::min(sums.handed_on, inside) / 2;
    const double worthwhile = effort_.cuts_finely ? kFinestShare : kWorthwhileShare;
    const bool saves_memory = saved >= context_.peak_bytes * worthwhile &&
                              context_.peak_bytes * kFinestShare >= static_cast<double>(effort_.min_bytes);
    double least = 0;
    double chosen_cost = 0;
    for (int64_t trips = 2; trips <= std::min(parts_, kMaxTrips); ++trips) {
      const bool divides = parts_ % trips == 0;
      if (!divides && !may_end_short(phase, trips)) continue;
      const auto padding =
          static_cast<double>(ceil_div(parts_, trips) * trips - parts_) / static_cast<double>(parts_);
      const double cost = static_cast<double>(trips - 1) * sums.trip_time + padding * sums.time -
                          cache_gain(phase, static_cast<double>(trips));
      const bool is_faster = divides && cost + kMinSpeedGain * sums.time < least;
      const bool is_smaller = saves_memory && cost <= least + effort_.chunk_overhead * sums.time &&
                              inside > context_.peak_bytes * kFinestShare * static_cast<double>(phase.trips);
      if (is_faster || is_smaller) std::tie(phase.trips, chosen_cost) = std::pair(trips, cost);
      if (is_faster) least = cost;
    }
    if (phase.trips > 1)
      worth_ += saved * (1 - 1 / static_cast<double>(phase.trips)) /
                (1 + kTimeWeight * std::max(chosen_cost, 0.0) / sums.time);
  }

  /// What is stored outside any loop is there for later phases to read.
  void anchor_unchunked_values() {
    for (int64_t index = 0; index < std::ssize(phases_); ++index) {
      Phase& phase = phases_[index];
      for (const int32_t position : phase.ops) {
        State& state = states_[position];
        state.is_anchor |=
            phase.trips == 1 && state.first_phase == index && state.is_in_loop && nodes_[position].is_stored;
      }
      phase = {.trips = phase.trips};
    }
  }

  ChunkPlan finished_plan() const {
    ChunkPlan plan{.parts = parts_, .worth = worth_};
    for (const Phase& phase : phases_) {
      ChunkPlan::Phase& added = plan.phases.emplace_back(ChunkPlan::Phase{.trips = phase.trips});
      for (const int32_t position : phase.ops) added.ops.push_back(nodes_[position].op);
      for (const int32_t position : phase.results) added.results.push_back(nodes_[position].op->result());
    }
    for (const int32_t position : reached_) {
      if (states_[position].cut != nullptr) plan.cuts.emplace(nodes_[position].op, *states_[position].cut);
    }
    return plan;
  }

  ChunkPlanner& planner_;
  const ChunkContext& context_;
  const MemoryEffort& effort_;
  const std::vector<Node>& nodes_;
  std::vector<State> states_;
  Positions reached_;  ///< By the cut, in that order.
  std::vector<Phase> phases_;
  int64_t parts_ = 0;
  double worth_ = 0;
};

ChunkPlanner::ChunkPlanner(const Block& block, ChunkContext& context)
    : context_(context), nodes_(block.size()), ties_(context.ties.seen_from(block)) {
  Positions pauses{-1};
  for (int32_t position = 0; position < std::ssize(block); ++position) {
    const Op& op = *block[position];
    context.positions[op] = position;
    Node& node = nodes_[position];
    node.op = &op;
    node.pause = op.is(kPause) ? pauses.back() : pauses[arrival_of(op)];
    if (op.is(kPause)) pauses.push_back(position);
    const Values uses = uses_of(op);
    node.uses.reserve(uses.size());
    for (const Value use : uses) {
      const int32_t source = context.positions[use.op()];
      const bool is_own = source < position && nodes_[source].op == &use.op();
      node.uses.push_back({use, is_own ? source : -1});
      if (is_own) nodes_[source].users.push_back(position);
    }
  }
  for (const Tie& tie : ties_) nodes_[context.positions[*tie.test]].tests_tie = true;
}

const ChunkPlanner::Node& ChunkPlanner::described(int32_t position) {
  Node& node = nodes_[position];
  if (std::exchange(node.is_described, true) || node.op->results.size() != 1) return node;
  const Op& op = *node.op;
  node.dimensions = dimensions_of(op);
  node.bytes = bytes_of(op.result());
  node.time = arithmetic_time(op);
  node.is_stored = context_.stored.contains(op.result());
  node.is_free = op.def->kind == OpKind::source || is_view(op);
  node.is_contraction = op.def->kind == OpKind::contraction;
  return node;
}

ChunkPlan ChunkPlanner::plan(const Op& seed, const Dimension& dimension) {
  stop_if_cancelled();
  return Attempt(*this).plan(context_.positions[seed], dimension);
}

bool ChunkPlanner::has_cut(const Op& op, int64_t axis) const {
  return (nodes_[context_.positions[op]].cut_axes >> axis & 1U) != 0;
}

bool ChunkPlan::flows(const Op& user, size_t index) const {
  const int64_t axis = cuts.at(&user).operand_axes[index];
  const auto source = cuts.find(&user.operands[index].op());
  return axis != kWhole && source != cuts.end() && source->second.result_axis == axis;
}

}  // namespace gradplan::passes

#include "passes/memory/chunk_plan.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include "ir/axes.h"
#include "ir/regions.h"
#include "passes/cost.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// Values this much smaller than the seed are computed before the loops, if they can be. A count of the labels
// then does not end a phase.
constexpr double kSmallShare = 1.0 / 64;
// A loop must hold this share of the peak, and is cut no finer than the second share.
constexpr double kWorthwhileShare = 1.0 / 8;
constexpr double kFinestShare = 1.0 / 32;
constexpr int64_t kMaxTrips = 256;
// Between two axes, 1% of time counts as this many percent of the memory saved.
constexpr double kTimeWeight = 10;
// Several chunks are alive at once. Below this gain, the estimate is noise.
constexpr double kChunkShareOfCache = 0.35;
constexpr double kMinSpeedGain = 0.08;
// Each trip reads a whole operand and prepares it; and reads, adds to and writes a partial result.
constexpr double kPassesOverWhole = 2;
constexpr double kPassesOverPartial = 3;

bool is_free(const Op& op) { return op.def->kind == OpKind::source || is_view(op); }

class Planner {
 public:
  explicit Planner(const ChunkContext& context)
      : context_(context),
        effort_(context.settings.memory),
        positions_(context.index.positions),
        is_in_loop_(context.block.size()),
        first_phases_(context.block.size()) {}

  ChunkPlan plan(const Op& seed, const Dimension& dimension) {
    spread_cut(seed, dimension);
    drop_small_sources(bytes_of(seed.result()) * kSmallShare);
    assign_phases();
    find_results();
    for (ChunkPlan::Phase& phase : plan_.phases) choose_trips(phase);
    if (plan_.worth == 0) return std::move(plan_);
    anchor_unchunked_values();
    find_results();
    return std::move(plan_);
  }

 private:
  bool is_cut(const Op& op) const { return plan_.cuts.contains(&op); }
  bool is_partial(const Op& op) const { return plan_.cuts.at(&op).result_axis == kWhole; }

  void spread_cut(const Op& seed, const Dimension& dimension) {
    std::deque<const Op*> pending;
    const auto try_to_cut = [&](const Op& op, const std::function<bool(const Dimension&)>& matches) {
      if (is_cut(op) || !positions_.contains(&op) || op.results.size() != 1) return;
      for (const Dimension& each : dimensions_of(op)) {
        if (!matches(each) || std::gcd(parts_, each.parts) < 2) continue;
        parts_ = std::gcd(parts_, each.parts);
        plan_.cuts[&op] = each;
        pending.push_back(&op);
        return;
      }
    };
    try_to_cut(seed, [&](const Dimension& each) { return each.result_axis == dimension.result_axis; });
    for (; !pending.empty(); pending.pop_front()) {
      const Op& op = *pending.front();
      const Dimension own = plan_.cuts[&op];
      for (size_t i = 0; i < op.operands.size(); ++i) {
        if (own.operand_axes[i] != kWhole)
          try_to_cut(op.operands[i].op(),
                     [&](const Dimension& each) { return each.result_axis == own.operand_axes[i]; });
      }
      if (own.result_axis == kWhole || op.def->kind == OpKind::source) continue;
      const auto users = context_.index.users.find(op.result());
      if (users == context_.index.users.end()) continue;
      for (const Op* user : users->second) {
        const size_t i = std::ranges::find(user->operands, op.result()) - user->operands.begin();
        try_to_cut(*user, [&](const Dimension& each) { return each.operand_axes[i] == own.result_axis; });
      }
    }
  }

  void drop_small_sources(double small_bytes) {
    std::vector<size_t> cut;
    for (const auto& entry : plan_.cuts) cut.push_back(positions_.at(entry.first));
    std::ranges::sort(cut);
    for (const size_t position : cut) {
      const Op& op = *context_.block[position];
      bool stays = !is_free(op) && !is_partial(op) && bytes_of(op.result()) > small_bytes;
      for (size_t i = 0; i < op.operands.size(); ++i)
        stays |= plan_.flows(op, i) && is_in_loop_[context_.index.uses[position][i].source];
      is_in_loop_[position] = stays;
      // A free op costs nothing to copy into the loops, and is there already for the ops outside.
      if (!stays && !is_free(op)) plan_.cuts.erase(&op);
    }
  }

  /// Also finds the anchors: the values that a later phase reads, since they take too long to compute again.
  void assign_phases() {
    std::unordered_map<const Op*, double> repeat_times;
    for (size_t position = 0; position < context_.block.size(); ++position) {
      const Op& op = *context_.block[position];
      int64_t& phase = first_phases_[position];
      const bool in_loop = is_in_loop_[position];
      double time = in_loop ? arithmetic_time(op) : 0;
      double read = 0;
      const std::vector<BlockIndex::Use>& uses = context_.index.uses[position];
      for (size_t i = 0; i < uses.size(); ++i) {
        const auto& [value, source] = uses[i];
        if (source < 0) continue;
        const bool flows = in_loop && plan_.flows(op, i);
        phase = std::max(phase, first_phases_[source] + (!flows && is_in_loop_[source] ? 1 : 0));
        if (flows && !anchors_.contains(&value.op())) time += repeat_times[&value.op()];
        if (flows && anchors_.contains(&value.op())) read += bytes_of(value);
      }
      if (!in_loop) continue;
      const double bytes = bytes_of(op.result());
      repeat_times[&op] = time + std::max(read - bytes, 0.0) * context_.settings.traits.byte_time;
      if (is_partial(op) ||
          repeat_times[&op] >
              effort_.recompute_price * std::max(bytes, 4.0 * static_cast<double>(op.type().elements())))
        anchors_.insert(&op);
      plan_.phases.resize(std::max(std::ssize(plan_.phases), phase + 1));
    }
  }

  /// Works back from the last phase, since what a phase hands on is what later ones and the other ops need.
  void find_results() {
    std::vector<std::set<size_t>> results(plan_.phases.size());
    const auto hand_on = [&](int64_t source) {
      if (source >= 0 && is_in_loop_[source]) results[first_phases_[source]].insert(source);
    };
    for (size_t position = 0; position < context_.block.size(); ++position) {
      if (is_in_loop_[position]) continue;
      for (const BlockIndex::Use& use : context_.index.uses[position]) hand_on(use.source);
    }
    for (int64_t index = std::ssize(plan_.phases) - 1; index >= 0; --index) {
      ChunkPlan::Phase& phase = plan_.phases[index];
      for (const size_t position : results[index])
        phase.results.push_back(context_.block[position]->result());
      for (std::set<size_t> pending = results[index]; !pending.empty();
           pending.erase(std::prev(pending.end()))) {
        const size_t position = *pending.rbegin();
        const Op& op = *phase.ops.emplace_back(context_.block[position].get());
        for (size_t i = 0; i < op.operands.size(); ++i) {
          const auto& [value, source] = context_.index.uses[position][i];
          if (plan_.flows(op, i) && (first_phases_[source] == index || !anchors_.contains(&value.op()))) {
            pending.insert(source);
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

  Tally tally(const ChunkPlan::Phase& phase) const {
    const TargetTraits& traits = context_.settings.traits;
    const ValueSet results(phase.results.begin(), phase.results.end());
    // A value that is not stored keeps its operands until its own last use.
    std::unordered_map<const Op*, size_t> last_uses;
    for (const Op* op : std::views::reverse(phase.ops)) {
      const size_t needed = context_.stored.contains(op->result()) ? positions_.at(op) : last_uses[op];
      for (const Value operand : op->operands)
        last_uses[&operand.op()] = std::max(last_uses[&operand.op()], needed);
    }
    // What follows it is its epilogue, so its result takes no memory anyway.
    const Op* last_contraction = nullptr;
    for (const Op* op : phase.ops)
      last_contraction = op->def->kind == OpKind::contraction ? op : last_contraction;
    std::map<size_t, double> freed;
    double alive = 0;
    Tally sums;
    for (const Op* op : phase.ops) {
      for (; !freed.empty() && freed.begin()->first < positions_.at(op); freed.erase(freed.begin()))
        alive -= freed.begin()->second;
      const double bytes = bytes_of(op->result());
      const bool stored = context_.stored.contains(op->result());
      sums.time += arithmetic_time(*op) + (stored ? 2 * move_time(bytes, traits) : 0);
      sums.trip_time += stored ? traits.launch_time : 0;
      if (is_partial(*op)) {
        sums.trip_time += kPassesOverPartial * move_time(bytes, traits);
      } else if (results.contains(op->result())) {
        sums.handed_on += stored ? bytes : 2 * bytes;
      } else if (stored && op != last_contraction) {
        alive += bytes;
        sums.inside = std::max(sums.inside, alive);
        freed[last_uses[op]] += bytes;
      }
      for (size_t i = 0; op->def->kind == OpKind::contraction && i < op->operands.size(); ++i) {
        if (plan_.cuts.at(op).operand_axes[i] == kWhole)
          sums.trip_time += kPassesOverWhole * move_time(bytes_of(op->operands[i]), traits);
      }
    }
    return sums;
  }

  /// The time that is saved on values that only fit in cache as chunks. Most of a contraction's result never
  /// leaves its tile anyway.
  double cache_gain(const ChunkPlan::Phase& phase, double trips) const {
    const TargetTraits& traits = context_.settings.traits;
    double gain = 0;
    for (const Op* op : phase.ops) {
      const double bytes = bytes_of(op->result());
      if (!context_.stored.contains(op->result()) || op->def->kind == OpKind::contraction ||
          is_partial(*op) || contains(phase.results, op->result()) ||
          bytes / trips > traits.cache_bytes * kChunkShareOfCache)
        continue;
      gain += kPassesOverPartial * (move_time(bytes, traits) - trips * move_time(bytes / trips, traits));
    }
    return gain;
  }

  /// The fastest number of trips, or more if that saves a good share of the peak for little time.
  void choose_trips(ChunkPlan::Phase& phase) {
    // Maps and reductions alone mostly share one kernel's tiles, which is chunking enough unless every byte
    // counts.
    const auto contracts = [](const Op* op) { return op->def->kind == OpKind::contraction; };
    if (effort_.min_bytes > 0 && std::ranges::none_of(phase.ops, contracts)) return;
    const Tally sums = tally(phase);
    const double inside = sums.inside;
    // The results take their memory from the start, where they could have taken the place of other values.
    const double saved = inside - std::min(sums.handed_on, inside) / 2;
    const bool saves_memory = saved >= context_.peak_bytes * kWorthwhileShare &&
                              context_.peak_bytes * kFinestShare >= static_cast<double>(effort_.min_bytes);
    double least = 0;
    double chosen_cost = 0;
    for (int64_t trips = 2; trips <= std::min(parts_, kMaxTrips); ++trips) {
      if (parts_ % trips != 0) continue;
      const double cost =
          static_cast<double>(trips - 1) * sums.trip_time - cache_gain(phase, static_cast<double>(trips));
      const bool is_faster = cost + kMinSpeedGain * sums.time < least;
      const bool is_smaller = saves_memory && cost <= least + effort_.chunk_overhead * sums.time &&
                              inside > context_.peak_bytes * kFinestShare * static_cast<double>(phase.trips);
      if (is_faster || is_smaller) std::tie(phase.trips, chosen_cost) = std::pair(trips, cost);
      if (is_faster) least = cost;
    }
    if (phase.trips > 1)
      plan_.worth += saved * (1 - 1 / static_cast<double>(phase.trips)) /
                     (1 + kTimeWeight * std::max(chosen_cost, 0.0) / sums.time);
  }

  /// What is stored outside any loop is there for later phases to read.
  void anchor_unchunked_values() {
    for (int64_t index = 0; index < std::ssize(plan_.phases); ++index) {
      ChunkPlan::Phase& phase = plan_.phases[index];
      for (const Op* op : phase.ops) {
        const size_t position = positions_.at(op);
        if (phase.trips == 1 && first_phases_[position] == index && is_in_loop_[position] &&
            context_.stored.contains(op->result()))
          anchors_.insert(op);
      }
      phase = {.trips = phase.trips};
    }
  }

  const ChunkContext& context_;
  const MemoryEffort& effort_;
  const std::unordered_map<const Op*, size_t>& positions_;
  std::vector<bool> is_in_loop_;  ///< By position, as is the next.
  std::vector<int64_t> first_phases_;
  ChunkPlan plan_;
  int64_t parts_ = 0;
  std::unordered_set<const Op*> anchors_;
};

}  // namespace

BlockIndex::BlockIndex(const Block& block) {
  for (const auto& op : block) {
    std::vector<Use>& own = uses.emplace_back();
    for (const Value use : uses_of(*op)) {
      const auto source = positions.find(&use.op());
      own.push_back({use, source != positions.end() ? static_cast<int64_t>(source->second) : -1});
      users[use].push_back(op.get());
    }
    positions.emplace(op.get(), positions.size());
  }
}

bool ChunkPlan::flows(const Op& user, size_t index) const {
  const int64_t axis = cuts.at(&user).operand_axes[index];
  const auto source = cuts.find(&user.operands[index].op());
  return axis != kWhole && source != cuts.end() && source->second.result_axis == axis;
}

ChunkPlan plan_chunks(const ChunkContext& context, const Op& seed, const Dimension& dimension) {
  return Planner(context).plan(seed, dimension);
}

}  // namespace gradplan::passes

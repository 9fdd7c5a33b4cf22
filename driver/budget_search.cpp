#include "driver/budget_search.h"

#include <algorithm>
#include <array>
#include <deque>
#include <set>

#include "codegen/estimate.h"
#include "codegen/plan_builder.h"
#include "driver/background_task.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/memory/schedule.h"
#include "passes/pipeline.h"
#include "plan/memory_use.h"
#include "support/compile_monitor.h"

namespace gradplan::driver {
namespace {

using passes::MemoryEffort;
using plan::MemoryUse;

constexpr double kMaxRecomputeShare = 3;
constexpr double kAnyOverhead = 1e9;
// After this many rungs of a ladder that were chosen by the estimate, the search bisects.
constexpr int kMaxGuesses = 3;

constexpr MemoryEffort effort(double chunk_overhead, double recompute_price, bool nests_scans,
                              bool allows_winograd = true) {
  return {chunk_overhead,  recompute_price, kMaxRecomputeShare, 0, nests_scans,
          allows_winograd, false,           INT64_MAX};
}

constexpr MemoryEffort finely(MemoryEffort effort) {
  effort.cuts_finely = true;
  return effort;
}

/// A copy keeps its value alive a little longer, so the smallest plan may be one with none.
constexpr MemoryEffort on_the_device(MemoryEffort effort) {
  effort.parked_bytes = 0;
  return effort;
}

// Each gives a function in chunks, and then a ladder of schedules that recompute more and more of it.
constexpr std::array kEfforts{effort(0, 0, false),
                              effort(0.03, 12, false),
                              effort(0.1, 64, false),
                              effort(0.3, 64, true),
                              finely(effort(0, 0, true)),
                              finely(effort(0.3, 64, true)),
                              effort(1, 256, true),
                              on_the_device(effort(kAnyOverhead, 256, true, false)),
                              finely(effort(0, 0, true, false))};

// These are always compared. The others cost more time, and are only tried until one fits.
constexpr size_t kCheapEfforts = 2;

/// Tells apart the results of different efforts.
ir::Ints fingerprint(const ir::Function& function) {
  const std::vector<ir::Op*> ops = ir::all_ops(function.body);
  ir::Ints numbers{std::ssize(ops)};
  for (const ir::Op* op : ops) {
    if (ir::is_loop(*op))
      numbers.insert(numbers.end(), {op->attributes.integer("trips"), std::ssize(op->regions[0])});
  }
  return numbers;
}

/// A function that is ready to compile.
struct Form {
  std::unique_ptr<ir::Function> function;
  MemoryUse use;
  double time = 0;         ///< As its schedule estimates it.
  double launch_time = 0;  ///< By its launches, which also serves to compare it with other searches' forms.
};

double time_of(const plan::Plan& plan, const passes::TargetTraits& traits) {
  double time = 0;
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants)
      time += codegen::StepTime(variant, plan.replicas, traits).total;
  }
  return time;
}

MemoryUse use_of_state(const std::vector<StateVariable>& state) {
  MemoryUse use;
  for (const StateVariable& variable : state)
    (variable.is_on_host ? use.host_state : use.state) += variable.type.bytes();
  return use;
}

using Fits = std::function<bool(const MemoryUse&)>;

/// The forms of one function.
class Search {
 public:
  /// The lowering phase, with `settings`, made `lowered` of `source`, and `final_state` of the module's
  /// state.
  Search(const ir::Module& module, const ir::Function& source, const ir::Function& lowered,
         const std::vector<StateVariable>& final_state, const codegen::Target& target,
         const passes::Settings& settings)
      : source_(source),
        lowered_(lowered),
        lowered_nests_scans_(settings.memory.nests_scans),
        source_state_(module.state),
        target_(target),
        settings_(settings),
        final_state_(final_state) {}

  void add_ladder(const MemoryEffort& each) {
    settings_.memory = each;
    const int64_t room =
        settings_.options.host_budget.value_or(INT64_MAX) - use_of_state(final_state_).host_state;
    settings_.memory.parked_bytes =
        settings_.traits.has_host_memory ? std::clamp<int64_t>(room, 0, each.parked_bytes) : 0;
    std::unique_ptr<ir::Function> fused = run(passes::kFusionPhase, lowered(), final_state_);
    if (!seen_.emplace(fingerprint(*fused), settings_.memory.parked_bytes).second) return;
    std::optional<Activity> activity("schedule");
    Ladder& ladder = ladders_.emplace_back(std::move(fused), settings_);
    activity.reset();
    Form form = measure(ladder, ladder.schedules.count() - 1);
    ladder.smallest = form.use;
    if (!best.function || form.use.total() < best.use.total()) best = std::move(form);
  }

  /// Moves to the fastest form that `fits`. `free_form` shows how far the estimates are off.
  void speed_up(const Fits& fits, const Form& free_form) {
    passes::Settings as_it_is = settings_;
    as_it_is.memory = {.recompute_share = 0, .min_bytes = INT64_MAX};
    const int64_t error =
        free_form.use.arena - passes::Schedules(*free_form.function, as_it_is).peak_bytes(0);
    for (const Ladder& ladder : ladders_) {
      if (fits(ladder.smallest)) climb(ladder, fits, error);
    }
  }

  Form measure(std::unique_ptr<ir::Function> function, double time) const {
    ir::Module alone{.state = final_state_};
    alone.functions.push_back(std::move(function));
    const plan::Plan plan = plan_without_code(alone, target_, settings_);
    return {std::move(alone.functions[0]), plan::memory_use(plan), time, time_of(plan, settings_.traits)};
  }

  Form best;  ///< The smallest so far, until speed_up().

 private:
  struct Ladder {
    Ladder(std::unique_ptr<ir::Function> function, const passes::Settings& settings)
        : fused(std::move(function)), schedules(*fused, settings) {}

    std::unique_ptr<ir::Function> fused;
    passes::Schedules schedules;
    MemoryUse smallest;
  };

  Form measure(const Ladder& ladder, size_t rung) const {
    std::optional<Activity> activity("schedule");
    std::unique_ptr<ir::Function> function = ladder.schedules.build(rung);
    activity.reset();
    return measure(std::move(function), ladder.schedules.time(rung));
  }

  /// Looks for the first rung that fits. A measurement is slow, so it guesses that rung from the schedules'
  /// estimates, corrected by their `error` at the latest measurement. Mostly two confirm the guess.
  void climb(const Ladder& ladder, const Fits& fits, int64_t error) {
    const passes::Schedules& schedules = ladder.schedules;
    const auto seems_to_fit = [&](size_t rung) {
      MemoryUse use = ladder.smallest;
      use.arena = schedules.peak_bytes(rung) + error;
      return fits(use);
    };
    size_t low = 0;
    size_t high = schedules.count();
    while (high > 0 && schedules.time(high - 1) >= best.time) --high;
    std::optional<BackgroundTask<Form>> ahead;
    size_t ahead_rung = 0;
    for (int guesses = 0; low < high; ++guesses) {
      size_t rung = guesses < kMaxGuesses ? low : (low + high) / 2;
      while (guesses < kMaxGuesses && rung + 1 < high && !seems_to_fit(rung)) ++rung;
      // The next rung to measure is mostly the one before, so that is done meanwhile. Its result counts only
      // if the search does come to it, so the plan does not depend on the number of cores.
      const bool is_under_way = ahead && ahead_rung == rung;
      if (!is_under_way) ahead.reset();
      if (!is_under_way && rung > low) {
        ahead_rung = rung - 1;
        ahead.emplace([this, &ladder, ahead_rung] { return measure(ladder, ahead_rung); });
      }
      Form form = is_under_way ? ahead->get() : measure(ladder, rung);
      error = form.use.arena - schedules.peak_bytes(rung);
      if (fits(form.use)) {
        high = rung;
        if (form.time < best.time) best = std::move(form);
      } else {
        low = rung + 1;
      }
    }
  }

  /// Of all that an effort says, lowering depends only on whether scans are nested.
  const ir::Function& lowered() {
    const auto is_scan = [](const ir::Op* op) { return op->is(ir::kScan); };
    if (settings_.memory.nests_scans == lowered_nests_scans_ ||
        std::ranges::none_of(ir::all_ops(lowered_.body), is_scan))
      return lowered_;
    if (!lowered_otherwise_) lowered_otherwise_ = run(passes::kLoweringPhase, source_, source_state_);
    return *lowered_otherwise_;
  }

  std::unique_ptr<ir::Function> run(const passes::Phase& phase, const ir::Function& function,
                                    const std::vector<StateVariable>& state) const {
    ir::Module alone{.state = state};
    alone.functions.push_back(ir::clone(function));
    // Which state can be sharded depends on all of the functions.
    passes::Settings settings = settings_;
    settings.options.shard_optimizer = settings.options.shard_parameters = false;
    settings.options.sharded_state.clear();
    for (const StateVariable& variable : final_state_) {
      if (variable.is_sharded()) settings.options.sharded_state.insert(variable.name);
    }
    passes::run_phase(phase, alone, settings);
    return std::move(alone.functions[0]);
  }

  const ir::Function& source_;
  const ir::Function& lowered_;
  bool lowered_nests_scans_;
  std::unique_ptr<ir::Function> lowered_otherwise_;
  const std::vector<StateVariable>& source_state_;
  const codegen::Target& target_;
  passes::Settings settings_;
  const std::vector<StateVariable>& final_state_;
  std::set<std::pair<ir::Ints, int64_t>> seen_;
  std::deque<Ladder> ladders_;
};

/// At least the peak of a plan whose functions each need one of `uses`.
int64_t combined_peak(const std::vector<MemoryUse>& uses) {
  MemoryUse all{.state = uses[0].state};
  for (const MemoryUse& use : uses) {
    all.inputs_and_outputs = std::max(all.inputs_and_outputs, use.inputs_and_outputs);
    all.arena = std::max(all.arena, use.arena);
    all.workspaces = std::max(all.workspaces, use.workspaces);
    all.constants =
        (use.constants > 0 ? round_up(all.constants, plan::kMaxAlignment) : all.constants) + use.constants;
  }
  return all.total();
}

ir::Module clone(const ir::Module& module) {
  ir::Module copy{.state = module.state};
  for (const auto& function : module.functions) copy.functions.push_back(ir::clone(*function));
  return copy;
}

}  // namespace

plan::Plan plan_without_code(const ir::Module& module, const codegen::Target& target,
                             const passes::Settings& settings) {
  return std::move(codegen::PlanBuilder(module, target, settings.options).plan());
}

Fit search_forms(const ir::Module& module, const codegen::Target& target, const passes::Settings& settings,
                 const SearchLimits& limits) {
  const int64_t budget = settings.options.memory_budget.value_or(INT64_MAX);
  ir::Module result = clone(module);
  passes::run_phase(passes::kLoweringPhase, result, settings);
  if (const int64_t state = use_of_state(result.state).state; state > limits.state_bytes)
    return {.module = {.state = result.state}, .peak_bytes = state};
  const ir::Module lowered = clone(result);
  std::deque<Search> searches;
  for (size_t i = 0; i < module.functions.size(); ++i)
    searches.emplace_back(module, *module.functions[i], *lowered.functions[i], lowered.state, target,
                          settings);
  BackgroundTask<void> cheap_ladders([&] {
    for (const MemoryEffort& each : std::span(kEfforts).first(kCheapEfforts)) {
      for (Search& search : searches) search.add_ladder(each);
    }
  });

  // The form that each function has with no budget.
  passes::run_phase(passes::kFusionPhase, result, settings);
  passes::run_phase(passes::kOrderingPhase, result, settings);
  passes::verify_result("the pipeline", result);
  const Activity activity("budget");
  const auto [free_use, free_time] = [&] {
    const plan::Plan plan = plan_without_code(result, target, settings);
    return std::pair(plan::memory_use(plan), time_of(plan, settings.traits));
  }();
  if (free_use.total() <= budget)
    return {std::move(result), free_use.total(), free_use.total(), free_time, free_time, kCheapEfforts};
  if (free_time > limits.free_time)
    return {.module = {.state = result.state}, .peak_bytes = INT64_MAX, .free_time = free_time};

  cheap_ladders.get();
  std::vector<MemoryUse> uses;
  std::vector<Form> free_forms;
  for (size_t i = 0; i < searches.size(); ++i) {
    std::unique_ptr<ir::Function>& function = result.functions[i];
    const Form& form =
        free_forms.emplace_back(searches.size() == 1 ? Form{std::move(function), free_use, 0, free_time}
                                                     : searches[i].measure(std::move(function), 0));
    if (form.use.total() <= searches[i].best.use.total())
      searches[i].best = {ir::clone(*form.function), form.use, 0, form.launch_time};
    uses.push_back(searches[i].best.use);
  }
  // A function's smaller form may suit the others less, so the last combination need not be the least.
  int64_t least = combined_peak(uses);
  size_t tried = kCheapEfforts;
  for (; tried < std::min(kEfforts.size(), limits.efforts) && combined_peak(uses) > budget; ++tried) {
    for (size_t i = 0; i < searches.size(); ++i) {
      searches[i].add_ladder(kEfforts.at(tried));
      uses[i] = searches[i].best.use;
    }
    least = std::min(least, combined_peak(uses));
  }
  const bool is_possible = least <= budget;
  double time = 0;
  for (size_t i = 0; i < searches.size(); ++i) {
    const auto fits = [&](const MemoryUse& use) {
      uses[i] = use;
      return combined_peak(uses) <= budget;
    };
    if (is_possible && fits(free_forms[i].use)) {
      searches[i].best = std::move(free_forms[i]);
    } else if (is_possible) {
      searches[i].speed_up(fits, free_forms[i]);
    }
    uses[i] = searches[i].best.use;
    time += searches[i].best.launch_time;
    result.functions[i] = std::move(searches[i].best.function);
  }
  passes::verify_result("the search for a budget", result);
  return {std::move(result), is_possible ? combined_peak(uses) : least, least, time, free_time, tried};
}

}  // namespace gradplan::driver

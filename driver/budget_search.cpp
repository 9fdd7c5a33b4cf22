#include "driver/budget_search.h"

#include <algorithm>
#include <array>
#include <deque>
#include <set>

#include "codegen/plan_builder.h"
#include "driver/background_task.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/memory/schedule.h"
#include "passes/pipeline.h"
#include "plan/memory_use.h"
#include "plan/peak.h"
#include "support/budget_error.h"
#include "support/compile_monitor.h"
#include "support/units.h"

namespace gradplan::driver {
namespace {

using passes::MemoryEffort;
using plan::MemoryUse;

constexpr double kMaxRecomputeShare = 3;
constexpr double kAnyOverhead = 1e9;
constexpr int kListedTensors = 5;
// After this many rungs of a ladder that were chosen by the estimate, the search bisects.
constexpr int kMaxGuesses = 3;

constexpr MemoryEffort effort(double chunk_overhead, double recompute_price, bool nests_scans,
                              bool allows_winograd = true) {
  return {chunk_overhead, recompute_price, kMaxRecomputeShare, 0, nests_scans, allows_winograd};
}

// Each gives a function in chunks, and then a ladder of schedules that recompute more and more of it.
constexpr std::array kEfforts{effort(0, 0, false),    effort(0.03, 12, false),
                              effort(0.1, 64, false), effort(0.3, 64, true),
                              effort(1, 256, true),   effort(kAnyOverhead, 256, true, false)};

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
  double time = 0;
};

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
    std::unique_ptr<ir::Function> fused = run(passes::kFusionPhase, lowered(), final_state_);
    if (!seen_.insert(fingerprint(*fused)).second) return;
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
    const MemoryUse use = plan::memory_use(plan_without_code(alone, target_, settings_));
    return {std::move(alone.functions[0]), use, time};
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
    passes::run_phase(phase, alone, settings_);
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
  std::set<ir::Ints> seen_;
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

[[noreturn]] void refuse(const plan::Plan& plan, int64_t budget) {
  const MemoryUse use = plan::memory_use(plan);
  throw BudgetError(fmt::format("the memory budget of {} is too small: the smallest that compiles is {} ({} "
                                "bytes), of which {} is state. Its largest tensors at the peak are:{}",
                                format_bytes(budget), format_bytes(use.total()), use.total(),
                                format_bytes(use.state), plan::largest_at_peak(plan, kListedTensors)),
                    use.total());
}

}  // namespace

plan::Plan plan_without_code(const ir::Module& module, const codegen::Target& target,
                             const passes::Settings& settings) {
  return std::move(codegen::PlanBuilder(module, target, settings.options).plan());
}

ir::Module fit_budget(const ir::Module& module, const codegen::Target& target,
                      const passes::Settings& settings) {
  const int64_t budget = settings.options.memory_budget.value_or(INT64_MAX);
  ir::Module result = clone(module);
  passes::run_phase(passes::kLoweringPhase, result, settings);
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
  const MemoryUse free_use = plan::memory_use(plan_without_code(result, target, settings));
  if (free_use.total() <= budget) return result;

  cheap_ladders.get();
  std::vector<MemoryUse> uses;
  std::vector<Form> free_forms;
  for (size_t i = 0; i < searches.size(); ++i) {
    std::unique_ptr<ir::Function>& function = result.functions[i];
    const Form& form =
        free_forms.emplace_back(searches.size() == 1 ? Form{std::move(function), free_use}
                                                     : searches[i].measure(std::move(function), 0));
    if (form.use.total() <= searches[i].best.use.total())
      searches[i].best = {ir::clone(*form.function), form.use};
    uses.push_back(searches[i].best.use);
  }
  for (size_t tried = kCheapEfforts; tried < kEfforts.size() && combined_peak(uses) > budget; ++tried) {
    for (size_t i = 0; i < searches.size(); ++i) {
      searches[i].add_ladder(kEfforts.at(tried));
      uses[i] = searches[i].best.use;
    }
  }
  const bool is_possible = combined_peak(uses) <= budget;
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
    result.functions[i] = std::move(searches[i].best.function);
  }
  if (!is_possible) refuse(plan_without_code(result, target, settings), budget);
  passes::verify_result("the search for a budget", result);
  return result;
}

}  // namespace gradplan::driver

#include "driver/budget_search.h"

#include <algorithm>
#include <array>
#include <deque>
#include <set>

#include "codegen/plan_builder.h"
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

plan::Plan plan_without_code(const ir::Module& module, const codegen::Target& target,
                             const passes::Settings& settings) {
  return std::move(codegen::PlanBuilder(module, target, settings.options).plan());
}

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
        alone_{.state = final_state} {}

  void add_ladder(const MemoryEffort& each) {
    settings_.memory = each;
    std::unique_ptr<ir::Function> fused = run(passes::kFusionPhase, lowered());
    if (!seen_.insert(fingerprint(*fused)).second) return;
    std::optional<Activity> activity("schedule");
    Ladder& ladder = ladders_.emplace_back(std::move(fused), settings_);
    activity.reset();
    Form form = measure(ladder, ladder.schedules.count() - 1);
    ladder.smallest = form.use;
    offer_as_smallest(std::move(form));
  }

  void offer_as_smallest(Form form) {
    if (!best.function || form.use.total() < best.use.total()) best = std::move(form);
  }

  /// Moves to the fastest form that `fits`.
  void speed_up(const Fits& fits) {
    for (const Ladder& ladder : ladders_) {
      if (fits(ladder.smallest)) climb(ladder, fits);
    }
  }

  Form measure(std::unique_ptr<ir::Function> function, double time) {
    alone_.functions.clear();
    alone_.functions.push_back(std::move(function));
    const MemoryUse use = plan::memory_use(plan_without_code(alone_, target_, settings_));
    return {std::move(alone_.functions[0]), use, time};
  }

  Form best;

 private:
  struct Ladder {
    Ladder(std::unique_ptr<ir::Function> function, const passes::Settings& settings)
        : fused(std::move(function)), schedules(*fused, settings) {}

    std::unique_ptr<ir::Function> fused;
    passes::Schedules schedules;
    MemoryUse smallest;
  };

  Form measure(const Ladder& ladder, size_t rung) {
    std::optional<Activity> activity("schedule");
    std::unique_ptr<ir::Function> function = ladder.schedules.build(rung);
    activity.reset();
    return measure(std::move(function), ladder.schedules.time(rung));
  }

  /// Looks for the first rung that fits. A measurement is slow, so it guesses that rung from the schedules'
  /// estimates, corrected by their error at the latest measurement. Mostly two confirm the guess.
  void climb(const Ladder& ladder, const Fits& fits) {
    const passes::Schedules& schedules = ladder.schedules;
    size_t known_rung = schedules.count() - 1;
    MemoryUse known_use = ladder.smallest;
    const auto seems_to_fit = [&](size_t rung) {
      MemoryUse use = known_use;
      use.arena += schedules.peak_bytes(rung) - schedules.peak_bytes(known_rung);
      return fits(use);
    };
    size_t low = 0;
    size_t high = schedules.count();
    while (high > 0 && schedules.time(high - 1) >= best.time) --high;
    for (int guesses = 0; low < high; ++guesses) {
      size_t rung = guesses < kMaxGuesses ? low : (low + high) / 2;
      while (guesses < kMaxGuesses && rung + 1 < high && !seems_to_fit(rung)) ++rung;
      Form form = measure(ladder, rung);
      known_rung = rung;
      known_use = form.use;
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
    if (!lowered_otherwise_) {
      alone_.state = source_state_;
      lowered_otherwise_ = run(passes::kLoweringPhase, source_);
    }
    return *lowered_otherwise_;
  }

  std::unique_ptr<ir::Function> run(const passes::Phase& phase, const ir::Function& function) {
    alone_.functions.clear();
    alone_.functions.push_back(ir::clone(function));
    passes::run_phase(phase, alone_, settings_);
    return std::move(alone_.functions[0]);
  }

  const ir::Function& source_;
  const ir::Function& lowered_;
  bool lowered_nests_scans_;
  std::unique_ptr<ir::Function> lowered_otherwise_;
  const std::vector<StateVariable>& source_state_;
  const codegen::Target& target_;
  passes::Settings settings_;
  ir::Module alone_;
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

ir::Module fit_budget(const ir::Module& module, const codegen::Target& target,
                      const passes::Settings& settings) {
  const int64_t budget = settings.options.memory_budget.value_or(INT64_MAX);
  ir::Module result = clone(module);
  passes::run_phase(passes::kLoweringPhase, result, settings);
  const ir::Module lowered = clone(result);
  passes::run_phase(passes::kFusionPhase, result, settings);
  passes::run_phase(passes::kOrderingPhase, result, settings);
  passes::verify_result("the pipeline", result);
  const Activity activity("budget");
  const MemoryUse free_use = plan::memory_use(plan_without_code(result, target, settings));
  if (free_use.total() <= budget) return result;

  std::deque<Search> searches;
  std::vector<MemoryUse> uses;
  std::vector<Form> free_forms;
  for (size_t i = 0; i < module.functions.size(); ++i) {
    Search& search = searches.emplace_back(module, *module.functions[i], *lowered.functions[i], lowered.state,
                                           target, settings);
    std::unique_ptr<ir::Function>& function = result.functions[i];
    free_forms.push_back(module.functions.size() == 1 ? Form{std::move(function), free_use}
                                                      : search.measure(std::move(function), 0));
    search.offer_as_smallest({ir::clone(*free_forms[i].function), free_forms[i].use, 0});
    uses.push_back(search.best.use);
  }
  bool is_possible = false;
  for (size_t tried = 0; tried < kEfforts.size() && (!is_possible || tried < kCheapEfforts); ++tried) {
    for (size_t i = 0; i < searches.size(); ++i) {
      searches[i].add_ladder(kEfforts.at(tried));
      uses[i] = searches[i].best.use;
    }
    is_possible = combined_peak(uses) <= budget;
  }
  for (size_t i = 0; i < searches.size(); ++i) {
    const auto fits = [&](const MemoryUse& use) {
      uses[i] = use;
      return combined_peak(uses) <= budget;
    };
    if (is_possible && fits(free_forms[i].use)) {
      searches[i].best = std::move(free_forms[i]);
    } else if (is_possible) {
      searches[i].speed_up(fits);
    }
    uses[i] = searches[i].best.use;
    result.functions[i] = std::move(searches[i].best.function);
  }
  if (!is_possible) refuse(plan_without_code(result, target, settings), budget);
  passes::verify_result("the search for a budget", result);
  return result;
}

}  // namespace gradplan::driver

#include "driver/placement_search.h"

#include <algorithm>
#include <array>

#include "driver/budget_search.h"
#include "passes/replicas/shard.h"
#include "plan/memory_use.h"
#include "plan/peak.h"
#include "plan/savings.h"
#include "support/budget_error.h"
#include "support/units.h"

namespace gradplan::driver {
namespace {

constexpr int kListedTensors = 5;
// State that has moved is less easy to read and to save, so moving it must gain this factor in time.
constexpr double kMinGain = 1.1;
// Moving less is worth this factor.
constexpr double kMaxLoss = 1.01;
// If a plan fits already, a move must free one part of the budget in this many to be tried.
constexpr int64_t kMinSavedShare = 32;

/// One kind of state, and where it goes. Each is dearer than the one before.
struct Move {
  StateRole role;
  bool is_to_host;
};
constexpr std::array kMoves{Move{StateRole::optimizer, false}, Move{StateRole::parameter, false},
                            Move{StateRole::optimizer, true}, Move{StateRole::parameter, true}};

/// What a move takes off the device, by the tensor's name. The smallest come first.
using Savings = std::vector<std::pair<int64_t, std::string>>;

std::set<std::string>& names_for(const Move& move, passes::Settings& settings) {
  return move.is_to_host ? settings.options.host_state : settings.options.sharded_state;
}

bool is_allowed(const Move& move, const passes::Settings& settings) {
  const CompileOptions& options = settings.options;
  if (move.is_to_host) return settings.traits.has_host_memory;
  const bool allows_optimizer = options.shard_optimizer.value_or(true);
  return options.replicas > 1 && allows_optimizer &&
         (move.role == StateRole::optimizer || options.shard_parameters.value_or(true));
}

Savings savings_of(const Move& move, const std::vector<StateVariable>& state,
                   const passes::Settings& settings) {
  if (!is_allowed(move, settings)) return {};
  int64_t room = settings.options.host_budget.value_or(INT64_MAX);
  for (const StateVariable& variable : state) room -= variable.is_on_host ? variable.type.bytes() : 0;
  Savings savings;
  for (const StateVariable& variable : state) {
    if (variable.role != move.role || !passes::is_movable(variable) || variable.is_on_host) continue;
    const int64_t bytes = variable.type.bytes();
    if (!move.is_to_host && !variable.is_sharded())
      savings.emplace_back(bytes - bytes / settings.options.replicas, variable.name);
    if (!move.is_to_host || bytes > room) continue;
    room -= bytes;
    savings.emplace_back(bytes, variable.name);
  }
  std::ranges::stable_sort(savings, {}, [](const auto& each) { return each.first; });
  return savings;
}

class Placer {
 public:
  Placer(const ir::Module& module, const codegen::Target& target, const passes::Settings& settings)
      : module_(module),
        target_(target),
        budget_(settings.options.memory_budget.value_or(INT64_MAX)),
        best_{settings} {}

  ir::Module run() && {
    passes::Settings settings = best_.settings;
    std::vector<StateVariable> state = try_out({settings}, {.state_bytes = budget_});
    for (const Move& move : kMoves) {
      if (fits() && best_.fit.time <= kMinGain * latest_free_time_) break;
      Savings savings = savings_of(move, state, settings);
      int64_t saved = 0;
      for (const auto& [bytes, name] : savings) {
        saved += bytes;
        names_for(move, settings).insert(name);
      }
      if (savings.empty() || (fits() && saved < budget_ / kMinSavedShare)) continue;
      const SearchLimits limits = fits() ? SearchLimits{budget_, best_.fit.time / kMinGain, best_.fit.efforts}
                                         : SearchLimits{budget_};
      state = try_out({settings, move, std::move(savings)}, limits);
    }
    if (!fits()) refuse();
    move_less();
    return std::move(best_.fit.module);
  }

 private:
  struct Trial {
    passes::Settings settings;
    Move latest{};
    Savings savings;  ///< Of the latest move.
    Fit fit{.peak_bytes = INT64_MAX};
  };

  bool fits() const { return best_.fit.peak_bytes <= budget_ && !best_.fit.module.functions.empty(); }

  /// Gives the state as the trial has placed it.
  std::vector<StateVariable> try_out(Trial trial, const SearchLimits& limits) {
    const Fit& fit = trial.fit = search_forms(module_, target_, trial.settings, limits);
    std::vector<StateVariable> state = fit.module.state;
    latest_free_time_ = fit.free_time;
    if (fit.module.functions.empty()) {
      unsearched_.push_back(std::move(trial));
    } else if (fits() ? fit.peak_bytes <= budget_ && kMinGain * fit.time < best_.fit.time
                      : fit.peak_bytes < best_.fit.peak_bytes) {
      best_ = std::move(trial);
    }
    return state;
  }

  /// Takes back a part of the latest move: first so much that more must be recomputed, and then only what the
  /// budget has left. Sharding the optimizer takes no time, so nothing is recomputed to avoid that.
  void move_less() {
    const int64_t left = budget_ - best_.fit.peak_bytes;
    const int64_t most = best_.latest.role == StateRole::optimizer && !best_.latest.is_to_host
                             ? left
                             : budget_ - best_.fit.least_bytes;
    size_t previous = best_.savings.size();
    for (int64_t spare : {most - most / 8, most / 2, left - left / 8, left / 2}) {
      passes::Settings settings = best_.settings;
      size_t count = 0;
      for (; count < best_.savings.size() && best_.savings[count].first <= spare; ++count) {
        spare -= best_.savings[count].first;
        names_for(best_.latest, settings).erase(best_.savings[count].second);
      }
      if (count == 0 || count >= previous) continue;
      previous = count;
      Fit fit =
          search_forms(module_, target_, settings, {budget_, kMaxLoss * best_.fit.time, best_.fit.efforts});
      if (fit.peak_bytes > budget_ || fit.time > kMaxLoss * best_.fit.time) continue;
      best_.fit = std::move(fit);
      return;
    }
  }

  [[noreturn]] void refuse() {
    // State alone was too much for these, but one of them may yet have the smallest plan.
    std::vector<Trial> rest = std::exchange(unsearched_, {});
    std::ranges::reverse(rest);
    for (Trial& trial : rest) {
      if (trial.fit.peak_bytes < best_.fit.peak_bytes) try_out(std::move(trial), {});
    }
    const plan::Plan plan = plan_without_code(best_.fit.module, target_, best_.settings);
    const int64_t least = best_.fit.peak_bytes;
    std::string means;
    for (const std::string& line : plan::describe_savings(plan)) means += "\n  " + line;
    throw BudgetError(
        fmt::format("the memory budget of {} is too small: the smallest that compiles is {} ({} "
                    "bytes), of which {} is state. Its largest tensors at the peak are:{}{}{}",
                    format_bytes(budget_), format_bytes(least), least,
                    format_bytes(plan::memory_use(plan).state), plan::largest_at_peak(plan, kListedTensors),
                    means.empty() ? "" : "\nTo get there, it has", means),
        least);
  }

  const ir::Module& module_;
  const codegen::Target& target_;
  int64_t budget_;
  Trial best_;  ///< The fastest that fits, or else the smallest.
  std::vector<Trial> unsearched_;
  double latest_free_time_ = 0;  ///< No further move gives a faster step.
};

}  // namespace

ir::Module fit_budget(const ir::Module& module, const codegen::Target& target,
                      const passes::Settings& settings) {
  return Placer(module, target, settings).run();
}

}  // namespace gradplan::driver

#include "passes/memory/rematerialize.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <ranges>

#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

// Steps are played out in batches of this many, the most promising first, until one helps.
constexpr size_t kBatch = 12;
constexpr size_t kMaxPlayed = 96;
// A longer chain of tasks is never worth repeating for one tensor.
constexpr size_t kMaxChain = 256;
// The search ends after this many steps that leave the peak where it is, or this many tasks played in all.
constexpr size_t kMaxIdleSteps = 48;
constexpr int64_t kMaxWork = 80'000'000;
constexpr double kRungRatio = 0.985;
// A tensor below this share of the peak is not worth a step.
constexpr int64_t kSmallestShare = 2048;
// The most that alignment adds to a parked tensor.
constexpr int64_t kParkingGap = 256;

/// A smooth maximum of the bytes alive, so that a step also gains by lowering the turns just below the peak.
double pressure(const Timeline& timeline, int64_t scale) {
  double sum = 0;
  for (const int64_t bytes : timeline.turn_bytes) {
    double share = static_cast<double>(bytes) / static_cast<double>(scale);
    for (int squarings = 0; squarings < 4; ++squarings) share *= share;
    sum += share;
  }
  return sum;
}

}  // namespace

Rematerializer::Rematerializer(TaskGraph graph, double max_share, int64_t min_bytes)
    : graph_(std::move(graph)),
      order_(order_tasks(graph_)),
      turns_(graph_.tasks.size()),
      min_bytes_(std::max<int64_t>(min_bytes, 1)) {
  for (int32_t turn = 0; turn < std::ssize(order_); ++turn) turns_[order_[turn]] = turn;
  descend(max_share);
}

bool Rematerializer::may_repeat_after(int32_t task, int32_t turn) const {
  const Task& own = graph_.tasks[task];
  return own.is_repeatable &&
         std::ranges::all_of(own.is_unique_until, [&](int32_t other) { return turns_[other] <= turn; });
}

void Rematerializer::take(const Step& step, Choices& choices) {
  for (const int32_t tensor : step.dropped) choices.drops[tensor].push_back(step.turn);
  if (step.tightened >= 0) ++choices.modes[step.tightened];
  if (step.parks) ++choices.parks[step.dropped[0]];
}

void Rematerializer::undo(const Step& step, Choices& choices) {
  for (const int32_t tensor : step.dropped)
    choices.drops[tensor].erase(std::ranges::find(choices.drops[tensor], step.turn));
  if (step.tightened >= 0) --choices.modes[step.tightened];
  if (step.parks) --choices.parks[step.dropped[0]];
}

Choices Rematerializer::no_choices() const {
  return {std::vector<Ids>(graph_.bytes.size()), Ids(graph_.tasks.size()), Ids(graph_.unparkers.size())};
}

Timeline Rematerializer::play(const Choices& choices) const {
  Timeline timeline(graph_, order_);
  timeline.play(choices);
  return timeline;
}

/// Also drops the tensors that this one is computed from, since to keep those in its place would save
/// nothing. That stops at tensors that are alive anyway or have at most `kept_bytes`.
Rematerializer::Step Rematerializer::drop(int32_t tensor, int32_t turn, const std::vector<bool>& is_alive,
                                          const Timeline& now, const Choices& choices,
                                          int64_t kept_bytes) const {
  Step step{.dropped = {tensor}, .turn = turn};
  for (size_t i = 0; i < step.dropped.size() && i < kMaxChain; ++i) {
    const int32_t dropped = step.dropped[i];
    const bool is_parked = !choices.parks.empty() && choices.parks[dropped] > 0;
    const Task& maker = graph_.tasks[is_parked ? graph_.unparkers[dropped] : now.maker_of(dropped)];
    step.time += maker.modes[0].time + maker.transfer_time * graph_.exposed_share;
    for (const int32_t input : maker.inputs) {
      if (!is_alive[input] && graph_.bytes[input] > kept_bytes &&
          may_repeat_after(now.maker_of(input), turn) &&
          std::ranges::find(step.dropped, input) == step.dropped.end())
        step.dropped.push_back(input);
    }
  }
  return step;
}

int64_t Rematerializer::room_to_park(const Choices& choices) const {
  int64_t room = graph_.max_parked_bytes;
  for (size_t tensor = 0; tensor < choices.parks.size(); ++tensor)
    room -= choices.parks[tensor] > 0 ? graph_.bytes[tensor] + kParkingGap : 0;
  return room;
}

std::vector<Rematerializer::Step> Rematerializer::candidates(const Timeline& now,
                                                             const Choices& choices) const {
  const Timeline::Run& peak = now.runs[now.peak_run];
  std::vector<bool> is_alive(graph_.bytes.size());
  Ids droppable;
  for (const Timeline::Copy& copy : now.copies) {
    if (copy.made > now.peak_run || copy.last_use <= now.peak_run) continue;
    is_alive[copy.tensor] = true;
    if (now.runs[copy.last_use].turn > peak.turn &&
        graph_.bytes[copy.tensor] >= std::max(min_bytes_, now.peak_bytes / kSmallestShare))
      droppable.push_back(copy.tensor);
  }
  std::vector<std::pair<double, Step>> priced;
  const int64_t room = room_to_park(choices);
  // Once transfers take as long as the kernels do, nothing hides a further one.
  const bool is_link_full = now.transfer_time * (1 + graph_.exposed_share) >= now.time;
  for (const int32_t tensor : droppable) {
    const int64_t bytes = graph_.bytes[tensor];
    if (!graph_.unparkers.empty() && graph_.unparkers[tensor] >= 0 &&
        (choices.parks[tensor] > 0 || bytes + kParkingGap <= room)) {
      const double both_ways = 2 * graph_.tasks[graph_.unparkers[tensor]].transfer_time;
      priced.emplace_back(both_ways * (is_link_full ? 1 : graph_.exposed_share) / static_cast<double>(bytes),
                          Step{.dropped = {tensor}, .turn = peak.turn, .parks = true});
    }
    if (!may_repeat_after(now.maker_of(tensor), peak.turn)) continue;
    // A tensor that is dropped elsewhere is recomputed anyway, so to drop it here may only move that work.
    const double discount = choices.drops[tensor].empty() ? 1 : 0.5;
    for (const int64_t kept_bytes : {bytes / 16, bytes * 3 / 4}) {
      Step step = drop(tensor, peak.turn, is_alive, now, choices, kept_bytes);
      if (step.dropped.size() > kMaxChain ||
          (!priced.empty() && !priced.back().second.parks && priced.back().second.dropped == step.dropped))
        continue;
      priced.emplace_back(discount * step.time / static_cast<double>(bytes), std::move(step));
    }
  }
  if (choices.modes[peak.task] + 1 < std::ssize(graph_.tasks[peak.task].modes))
    priced.emplace_back(0, Step{.tightened = peak.task});
  std::ranges::stable_sort(priced, {}, &std::pair<double, Step>::first);
  std::vector<Step> steps;
  for (auto& [price, step] : priced | std::views::take(kMaxPlayed)) steps.push_back(std::move(step));
  return steps;
}

void Rematerializer::descend(double max_share) {
  Choices choices = no_choices();
  Timeline now = play(choices);
  Timeline trial(graph_, order_);
  Rung lowest = rungs_.emplace_back(Rung{now.peak_bytes, now.time, 0});
  const double max_time = now.time * (1 + max_share);
  for (int64_t work = 0;
       now.peak_bytes > 0 && steps_.size() < lowest.steps + kMaxIdleSteps && work < kMaxWork;) {
    const double before = pressure(now, now.peak_bytes);
    std::optional<Step> best;
    double best_worth = 0;
    size_t played = 0;
    for (Step& step : candidates(now, choices)) {
      stop_if_cancelled();
      if (best && played % kBatch == 0) break;
      ++played;
      take(step, choices);
      trial.play(choices);
      undo(step, choices);
      work += std::ssize(trial.runs);
      if (trial.time > max_time || trial.peak_bytes > now.peak_bytes) continue;
      step.time = trial.time - now.time;
      const double worth = (before - pressure(trial, now.peak_bytes)) / std::max(step.time, 1.0);
      if (worth <= best_worth) continue;
      best = std::move(step);
      best_worth = worth;
    }
    if (!best) break;
    take(steps_.emplace_back(std::move(*best)), choices);
    now.play(choices);
    if (now.peak_bytes < lowest.peak_bytes) lowest = {now.peak_bytes, now.time, steps_.size()};
    if (static_cast<double>(lowest.peak_bytes) < kRungRatio * static_cast<double>(rungs_.back().peak_bytes))
      rungs_.push_back(lowest);
  }
  if (lowest.steps != rungs_.back().steps) rungs_.push_back(lowest);
}

Choices Rematerializer::choices_for(size_t rung) const {
  Choices choices = no_choices();
  std::vector<const Step*> taken;
  for (const Step& step : std::span(steps_).first(rungs_[rung].steps)) {
    take(step, choices);
    taken.push_back(&step);
  }
  std::ranges::stable_sort(taken, std::greater<>(), &Step::time);
  Timeline trial(graph_, order_);
  double time = rungs_[rung].time;
  for (const Step* step : taken) {
    stop_if_cancelled();
    undo(*step, choices);
    trial.play(choices);
    if (trial.time <= time && trial.peak_bytes <= rungs_[rung].peak_bytes) {
      time = trial.time;
    } else {
      take(*step, choices);
    }
  }
  return choices;
}

}  // namespace gradplan::passes

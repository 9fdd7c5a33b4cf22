#include "runtime/cuda/tuning/tuner.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <ranges>
#include <sstream>

#include "plan/launches.h"
#include "support/hash.h"

namespace gradplan::runtime::cuda {
namespace {

using Json = nlohmann::json;

/// The last four each force a kind of way.
constexpr std::array<std::string_view, 7> kModes{"timed",  "untimed",  "unchecked", "kernel",
                                                 "tiling", "cublaslt", "cudnn"};
// A way must take less than this share of the time of one that comes before it, or noise would decide.
constexpr double kClearGain = 0.98;

std::string mode_for(bool is_deterministic) {
  const char* chosen = std::getenv("GRADPLAN_TUNING");
  const std::string mode = chosen != nullptr && *chosen != '\0' ? chosen : "timed";
  user_check(std::ranges::count(kModes, mode) > 0, "GRADPLAN_TUNING is '{}', which is not one of {}", mode,
             fmt::join(kModes, ", "));
  return mode == "timed" && is_deterministic ? "untimed" : mode;
}

AlgorithmSource joined(AlgorithmSource first, AlgorithmSource second) {
  return [first = std::move(first), second = std::move(second)] {
    std::optional<Algorithm> way = first();
    return way ? way : second();
  };
}

/// Joins the replicas' texts, with spaces between them.
std::string gather(Communicator& communicator, std::string own) {
  const size_t longest = std::ranges::max(communicator.all_gather(own.size()));
  own.resize(longest, ' ');
  std::string all(longest * communicator.size(), ' ');
  communicator.all_gather(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(all)));
  return all;
}

/// What a replica has chosen for a launch.
struct Vote {
  uint64_t key = 0;
  Verdict verdict;
};

}  // namespace

Tuner::Tuner(Device& device, const plan::Plan& plan, std::span<const CUfunction> functions,
             bool is_deterministic)
    : device_(device), plan_(plan), mode_(mode_for(is_deterministic)), ways_(device, plan, functions) {}

bool Tuner::is_undecided(const plan::Variant& variant) const {
  return std::ranges::any_of(variant.launches, [&](const plan::Launch& launch) {
    return std::holds_alternative<plan::TunedCall>(launch.action) && !choice_of_.contains(&launch);
  });
}

void Tuner::decide(const plan::Variant& variant, std::byte* constants, std::span<std::byte> free_memory) {
  const Bench bench{device_,
                    device_.create_stream(),
                    device_.create_event(CU_EVENT_DEFAULT),
                    device_.create_event(CU_EVENT_DEFAULT),
                    constants,
                    free_memory};
  for (const plan::Launch& launch : variant.launches) {
    const auto* call = std::get_if<plan::TunedCall>(&launch.action);
    if (call == nullptr || choice_of_.contains(&launch)) continue;
    const TunedLaunch tuned{variant, launch, *call};
    const uint64_t key = ways_.key_of(tuned);
    if (!choices_.contains(key)) choices_.emplace(key, choose(tuned, key, bench));
    ++choices_.at(key).launches;
    choice_of_[&launch] = &choices_.at(key);
    has_news_ = true;
  }
  device_.synchronize(bench.stream);
}

std::optional<Tuner::Choice> Tuner::adopt(const TunedLaunch& tuned, const Verdict& verdict,
                                          const char* basis) {
  std::optional<Algorithm> way = ways_.named(tuned, verdict.way);
  if (!way) return std::nullopt;
  return Choice{tuned, verdict, basis, std::make_shared<const Algorithm>(std::move(*way))};
}

AlgorithmSource Tuner::in_order(const TunedLaunch& tuned) {
  const std::optional<plan::LibraryRoute>& route = tuned.call.library;
  AlgorithmSource fallback = each_of({ways_.fallback(tuned)});
  if (mode_ == "tiling") return joined(each_of(ways_.tilings(tuned)), fallback);
  const bool is_free = mode_ == "timed" || mode_ == "untimed" || mode_ == "unchecked";
  const bool library_leads = route && (is_free ? route->is_preferred : mode_ == plan::library_name(*route));
  const AlgorithmSource ours = mode_ == "timed" ? joined(fallback, each_of(ways_.tilings(tuned))) : fallback;
  if (library_leads) return joined(ways_.of_library(tuned), ours);
  return mode_ == "timed" ? joined(ours, ways_.of_library(tuned)) : ours;
}

Tuner::Choice Tuner::choose(const TunedLaunch& tuned, uint64_t key, const Bench& bench) {
  if (const auto pin = std::ranges::find(plan_.pins, key, &plan::Pin::key);
      pin != plan_.pins.end() && (mode_ == "timed" || mode_ == "untimed")) {
    if (std::optional<Choice> pinned = adopt(tuned, {pin->way}, "pinned")) return *pinned;
  }
  const uint64_t own_key = hash_bytes(std::as_bytes(std::span(mode_)), key);
  const std::optional<Verdict> earlier = find_verdict(own_key);
  if (earlier && !earlier->way.empty()) {
    if (std::optional<Choice> cached = adopt(tuned, *earlier, "cached")) return *cached;
  }
  const std::optional<Choice> tried = try_ways(tuned, own_key, bench, earlier);
  if (!tried) return adopt(tuned, {std::string(kFallbackWay)}, "no memory for a trial").value();
  if (tried->verdict.attempts.empty()) return *tried;
  // Of processes that try the same launch at once, the first to end decides for all, and for later runs.
  store_verdict(own_key, tried->verdict, earlier.has_value());
  const std::optional<Verdict> kept = find_verdict(own_key);
  if (!kept || kept->way == tried->verdict.way || !tried->verdict.accepts(kept->way)) return *tried;
  return adopt(tuned, *kept, "cached").value_or(*tried);
}

std::optional<Tuner::Choice> Tuner::try_ways(const TunedLaunch& tuned, uint64_t key, const Bench& bench,
                                             const std::optional<Verdict>& earlier) {
  const bool is_timed = mode_ == "timed";
  const AlgorithmSource next = in_order(tuned);
  std::vector<Algorithm> ways{next().value()};
  for (std::optional<Algorithm> way; is_timed && (way = next());) ways.push_back(std::move(*way));
  Choice choice{tuned, {ways[0].name}, "untried", std::make_shared<const Algorithm>(ways[0])};
  if (mode_ == "unchecked" || (ways.size() == 1 && ways[0].name == kFallbackWay)) return choice;

  Trial trial(bench, tuned);
  if (!trial.has_memory()) return std::nullopt;
  trial.check(ways_.fallback(tuned));
  Verdict& verdict = choice.verdict = {};
  if (earlier)
    std::ranges::copy_if(earlier->attempts, std::back_inserter(verdict.attempts),
                         [](const Verdict::Attempt& each) { return !each.fault.empty(); });
  const auto attempt = [&](const Algorithm& way) -> Verdict::Attempt {
    try {
      if (const std::string fault = way.name == kFallbackWay ? "" : trial.check(way); !fault.empty())
        return {way.name, fault};
      const std::optional<double> time = trial.time(way, is_timed);
      return {way.name, time ? "" : "it cannot run in a graph", time.value_or(0)};
    } catch (const std::exception& error) {
      if (device_.driver().stream_synchronize(bench.stream) == CUDA_SUCCESS) return {way.name, error.what()};
      // Such a fault lasts until the process ends.
      verdict.attempts.push_back({way.name, "it made the GPU fail"});
      store_verdict(key, {"", verdict.attempts}, true);
      user_error(tuned.launch.origin, "the GPU failed in a trial of '{}', which the next run leaves out: {}",
                 way.name, error.what());
    }
  };
  double least = 0;
  for (size_t i = 0; i < ways.size(); ++i) {
    if (std::ranges::count(verdict.attempts, ways[i].name, &Verdict::Attempt::way) == 0) {
      const Verdict::Attempt outcome = attempt(ways[i]);
      verdict.attempts.push_back(outcome);
      if (outcome.fault.empty() && (verdict.way.empty() || outcome.microseconds < kClearGain * least)) {
        std::tie(verdict.way, least) = std::tie(outcome.way, outcome.microseconds);
        choice.way = std::make_shared<const Algorithm>(ways[i]);
      }
    }
    if (std::optional<Algorithm> way = is_timed || !verdict.way.empty() ? std::nullopt : next())
      ways.push_back(std::move(*way));
  }
  if (verdict.way.empty()) {
    verdict.way = kFallbackWay;
    choice.way = std::make_shared<const Algorithm>(ways_.fallback(tuned));
  }
  choice.basis = is_timed ? "timed" : "untimed";
  return choice;
}

// The first replica that has a launch decides, unless another has not accepted its way, or has another GPU or
// library.
bool Tuner::share(Communicator& communicator) {
  std::string own;
  for (const auto& [key, choice] : choices_)
    own += fmt::format("{} {} {}\n", ways_.code_key_of(choice.tuned), key, choice.verdict.text());
  std::map<uint64_t, std::vector<Vote>> votes;  // By the code's key, in the order of the ranks.
  std::istringstream lines(gather(communicator, own));
  uint64_t code_key = 0;
  uint64_t their_key = 0;
  for (std::string text; std::getline(lines >> code_key >> their_key >> std::ws, text);)
    votes[code_key].push_back({their_key, Verdict::parse(text).value_or(Verdict{std::string(kFallbackWay)})});
  bool has_changed = false;
  for (auto& [key, choice] : choices_) {
    const std::vector<Vote>& all = votes.at(ways_.code_key_of(choice.tuned));
    Verdict agreed{all[0].verdict.way, choice.verdict.attempts};
    const auto differs = [&](const Vote& vote) {
      return vote.key != all[0].key || !vote.verdict.accepts(agreed.way);
    };
    if (std::ranges::any_of(all, differs)) agreed.way = kFallbackWay;
    if (agreed.way == choice.verdict.way) continue;
    const std::optional<Choice> shared = adopt(choice.tuned, agreed, "shared");
    user_check(shared.has_value(), choice.tuned.launch.origin, "the library no longer offers '{}'",
               agreed.way);
    replaced_.push_back(std::exchange(choice.way, shared->way));
    std::tie(choice.verdict, choice.basis) = std::tie(shared->verdict, shared->basis);
    has_changed = true;
  }
  has_news_ = false;
  return has_changed;
}

std::vector<plan::Pin> Tuner::pins() const {
  std::vector<plan::Pin> pins;
  pins.reserve(choices_.size());
  for (const auto& [key, choice] : choices_) pins.push_back({key, choice.verdict.way});
  return pins;
}

std::string Tuner::report() const {
  std::vector<const Choice*> ordered;
  for (const Choice& choice : choices_ | std::views::values) ordered.push_back(&choice);
  std::ranges::sort(ordered, {}, [](const Choice* choice) { return choice->tuned.call.kernels[0].kernel; });
  Json list = Json::array();
  for (const Choice* choice : ordered) {
    Json& item = list.emplace_back(Json::object());
    item["way"] = choice->verdict.way;
    item["attempts"] = Json::array();
    for (const auto& [way, fault, microseconds] : choice->verdict.attempts)
      item["attempts"].push_back({{"way", way}, {"fault", fault}, {"us", microseconds}});
    item["kernel"] = plan::name_of(plan_, choice->tuned.launch);
    item["source"] = to_string(choice->tuned.launch.origin);
    item["library"] =
        choice->tuned.call.library ? Json(plan::library_name(*choice->tuned.call.library)) : Json();
    item["launches"] = choice->launches;
    item["basis"] = choice->basis;
  }
  return list.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace gradplan::runtime::cuda

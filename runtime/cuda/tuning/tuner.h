#pragma once

#include "runtime/cuda/tuning/trial.h"
#include "runtime/cuda/tuning/verdicts.h"
#include "runtime/replicas/communicator.h"

namespace gradplan::runtime::cuda {

/// Chooses the way of each of a plan's tuned launches. docs/cuda-tuning.md gives the rules.
class Tuner {
 public:
  /// Throws UserError if GRADPLAN_TUNING is set to something unknown.
  Tuner(Device& device, const plan::Plan& plan, std::span<const CUfunction> functions, bool is_deterministic);

  /// Whether the variant has a launch with no way yet.
  bool is_undecided(const plan::Variant& variant) const;
  /// Nothing else may be using `free_memory`, which is on the device.
  void decide(const plan::Variant& variant, std::byte* constants, std::span<std::byte> free_memory);

  // These need a launch that is decided. What they give lasts as long as the tuner.
  const Algorithm& way_of(const plan::Launch& launch) const { return *choice_of_.at(&launch)->way; }
  Algorithm fallback_of(const TunedLaunch& tuned) const { return ways_.fallback(tuned); }

  /// Whether it has decided anything since the last share().
  bool has_news() const { return has_news_; }
  /// Makes the replicas take the same way for equal launches. All must call it. Says whether a way has
  /// changed.
  bool share(Communicator& communicator);

  std::vector<plan::Pin> pins() const;
  /// A JSON list, with an item for each distinct launch that is decided.
  std::string report() const;

 private:
  struct Choice {
    TunedLaunch tuned;  ///< The first with its key.
    Verdict verdict;
    const char* basis = "";
    std::shared_ptr<const Algorithm> way;
    int64_t launches = 0;
  };

  Choice choose(const TunedLaunch& tuned, uint64_t key, const Bench& bench);
  AlgorithmSource in_order(const TunedLaunch& tuned);
  std::optional<Choice> try_ways(const TunedLaunch& tuned, uint64_t key, const Bench& bench,
                                 const std::optional<Verdict>& earlier);
  std::optional<Choice> adopt(const TunedLaunch& tuned, const Verdict& verdict, const char* basis);

  Device& device_;
  const plan::Plan& plan_;
  std::string mode_;
  Ways ways_;
  std::map<uint64_t, Choice> choices_;
  std::map<const plan::Launch*, const Choice*> choice_of_;
  std::vector<std::shared_ptr<const Algorithm>> replaced_;  ///< A trace may still hold their names.
  bool has_news_ = false;
};

}  // namespace gradplan::runtime::cuda

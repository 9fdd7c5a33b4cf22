#pragma once

#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/io/host_tensor.h"
#include "support/pages.h"
#include "tools/run/batch_cursor.h"

namespace gradplan::run {

/// Receives each step's outputs, and makes the run's from them.
class Results {
 public:
  /// With `whole_set`, tensors are joined in file order, integer scalars are summed, and other scalars are
  /// averaged by example count. Otherwise the result is the last step's: the first rank's, but for the mean
  /// of float scalars. Without `keep_tensors`, only scalars are kept.
  Results(const plan::Entry& entry, const Batching& batching, bool whole_set, bool keep_tensors);

  /// Where a step writes: one pointer for each output slot.
  std::span<void* const> pointers() const { return pointers_; }
  /// The bytes there of the outputs that every rank's batch has a part in.
  std::span<const std::span<std::byte>> combined() const { return combined_; }
  /// Comes before the add() of each step's first batch.
  void start_step();
  /// Takes in what a batch wrote.
  void add(const Batch& batch);

  /// The loss so far: the scalar called "loss", or else the first float scalar. Needs a step.
  std::optional<double> loss() const;

  const std::string& loss_name() const { return slots_.at(loss_output_.value_or(0)).name; }

  /// Ends the collection, and notes what was made of each scalar. Empty if no step ran.
  std::map<std::string, io::HostTensor> take();

 private:
  enum class Rule : uint8_t { drop, last, join, stack, average, sum };

  struct Output {
    Rule rule = Rule::drop;
    Pages buffer;
    io::HostTensor joined;
    double weighted_sum = 0;  ///< By example count.
    double sum = 0;
    double least = std::numeric_limits<double>::infinity();
    double greatest = -std::numeric_limits<double>::infinity();
  };

  Rule rule_for_set(size_t output) const;
  void explain_scalar(size_t output) const;
  io::HostTensor latest(size_t output) const;

  const plan::Entry& entry_;
  const Batching& batching_;
  const std::vector<plan::Slot>& slots_;  ///< Those of a full batch.
  std::vector<Output> outputs_;
  std::vector<void*> pointers_;
  std::vector<std::span<std::byte>> combined_;
  bool is_whole_set_;
  std::optional<size_t> loss_output_;
  size_t latest_variant_ = 0;
  int64_t examples_ = 0;
  int64_t batches_ = 0;
};

/// A "name: value" line for each scalar, in the entry's order.
std::string scalar_lines(const plan::Entry& entry, const std::map<std::string, io::HostTensor>& outputs);

}  // namespace gradplan::run

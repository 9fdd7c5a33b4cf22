#pragma once

#include "runtime/executor.h"
#include "runtime/replicas/communicator.h"

namespace gradplan::runtime {

/// What an instance does with the other replicas, apart from the collectives of its plan.
class Replicas {
 public:
  /// Throws SharedFailure if the communicator has another number of ranks than the plan has replicas.
  Replicas(const plan::Plan& plan, const Options& options);

  /// Before a call of a variant that has collectives, makes sure that all are about to make the same call.
  void meet(size_t entry, size_t variant);
  /// The same for a call in parts.
  void note_sent(size_t entry, size_t variant) { sent_ = {entry, variant}; }
  void meet_for_sent() { meet(sent_.first, sent_.second); }

  /// See Instance::share_state().
  void share(Executor& executor, std::span<const size_t> slots);

  /// As read_slot() and write_slot(), but for the whole of a slot that is sharded.
  void read(Executor& executor, size_t slot, const ByteSink& sink);
  void write(Executor& executor, size_t slot, const io::ElementSource& source) const;

  /// Each replica draws random numbers of its own. The first one's seed is the run's.
  uint64_t own_seed(uint64_t seed) const;

 private:
  int64_t rank() const { return communicator_ ? communicator_->rank() : 0; }
  Communicator& others(std::string_view need) const;

  const plan::Plan& plan_;
  std::shared_ptr<Communicator> communicator_;
  uint64_t fingerprint_ = 0;
  /// By entry and variant, for those that have collectives.
  std::vector<std::vector<std::optional<uint64_t>>> call_fingerprints_;
  std::pair<size_t, size_t> sent_;
};

/// Throws the DataError for a status that is not clear, of the commit point. `own_rank` is given if the
/// other replicas may have other checks.
[[noreturn]] void report_failure(const plan::Plan& plan, const plan::Variant& variant, plan::Status status,
                                 std::optional<int64_t> own_rank = {});

}  // namespace gradplan::runtime

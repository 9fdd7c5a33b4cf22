#pragma once

#include <span>
#include <vector>

#include "plan/pauses.h"
#include "runtime/embedded_runner.h"

namespace gradplan::runtime {

/// How far an embedded runner's latest run has come, and where its tensors lie.
class RunProgress {
 public:
  RunProgress(const plan::Plan& plan, const Options& options);

  /// Gives what the call is to run. Throws UserError if it resumes a run that is not stopped at that pause,
  /// or lacks a tensor that it needs.
  plan::Leg start(const EmbeddedRunner::Call& call);
  /// Only after this can the run be resumed. Throws DataError unless `status`, of the leg's end, is clear.
  void finish(plan::Leg leg, const plan::Status& status);

  /// As plan::communicates(), but without a look at each launch.
  bool communicates(plan::Leg leg) const;

  /// For each of a call's tensors, as plan::first_stretches() gives it.
  const std::vector<int64_t>& first_stretches() const { return first_stretches_; }
  /// Each tensor's address in the latest call that needed it, so that a dummy moves nothing.
  std::span<void* const> tensors() const { return tensors_; }

 private:
  const std::string& name_of(size_t tensor) const;

  const plan::Plan& plan_;
  const plan::Variant& variant_;
  std::optional<int64_t> own_rank_;  ///< If the other replicas may have other plans.
  std::vector<int64_t> first_stretches_;
  std::vector<bool> communicates_;  ///< By stretch.
  std::vector<void*> tensors_;
  std::byte* block_ = nullptr;
  int64_t stopped_at_ = 0;
};

}  // namespace gradplan::runtime

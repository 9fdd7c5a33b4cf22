#pragma once

#include <memory>

#include "runtime/replicas/communicator.h"
#include "tools/run/run.h"

namespace gradplan::run {

/// The ranks that `mpirun` started together, or else this process alone.
class ReplicaGroup {
 public:
  /// Throws UserError if there are several, but not as many as the plan has replicas.
  ReplicaGroup(const plan::Plan& plan, const Arguments& arguments);

  int64_t size() const { return communicator_ ? communicator_->size() : 1; }
  int64_t rank() const { return communicator_ ? communicator_->rank() : 0; }
  /// Only the leader writes files and says how the run goes.
  bool is_leader() const { return rank() == 0; }
  /// Null if alone.
  const std::shared_ptr<runtime::Communicator>& communicator() const { return communicator_; }

  /// This rank's share of the machine.
  int default_threads() const;
  int device() const;

  /// Throws SharedFailure unless every rank describes its run alike.
  void expect_same_run(const std::string& description) const;

  /// What the ranks tell each other after each step.
  struct StepStatus {
    bool wants_to_stop = false;
    std::string failure;
  };
  /// Combines all ranks' statuses, keeping the lowest rank's failure. Also gathers `outputs`.
  StepStatus gather_step(const StepStatus& own, std::span<const std::span<std::byte>> outputs);
  /// The failure of the lowest rank that has one, or an empty string.
  std::string first_failure(const std::string& own) { return gather_step({.failure = own}, {}).failure; }
  /// Puts in `outputs` what a rank had in them at the latest gather_step().
  void copy_outputs_of(int64_t rank, std::span<const std::span<std::byte>> outputs) const;

 private:
  std::shared_ptr<runtime::Communicator> communicator_;
  std::vector<std::byte> own_;
  std::vector<std::byte> all_;
};

}  // namespace gradplan::run

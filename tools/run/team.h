#pragma once

#include <memory>

#include "runtime/replicas/communicator.h"
#include "tools/run/run.h"

namespace gradplan::run {

/// The ranks that `mpirun` started together, or else this process alone.
class Team {
 public:
  /// Throws UserError if there are several, but not as many as the plan has replicas.
  Team(const plan::Plan& plan, const Arguments& arguments);

  int64_t size() const { return communicator_ ? communicator_->size() : 1; }
  int64_t rank() const { return communicator_ ? communicator_->rank() : 0; }
  /// It alone writes files and says how the run goes.
  bool is_leader() const { return rank() == 0; }
  /// Null if alone.
  const std::shared_ptr<runtime::Communicator>& communicator() const { return communicator_; }

  /// This rank's share of the machine.
  int default_threads() const;
  int device() const;

  /// Throws SharedFailure unless every rank describes its run alike.
  void expect_same_run(const std::string& description) const;

  /// What the ranks tell each other after each step.
  struct News {
    bool wants_to_stop = false;
    std::string failure;
  };
  /// Gives the news of all: the failure is that of the first rank to have one. Also gathers `outputs`.
  News confer(const News& own, std::span<const std::span<std::byte>> outputs);
  /// That of the first rank to have one, or nothing.
  std::string first_failure(const std::string& own) { return confer({.failure = own}, {}).failure; }
  /// Puts in `outputs` what a rank had in them at the latest confer().
  void recall(int64_t rank, std::span<const std::span<std::byte>> outputs) const;

 private:
  std::shared_ptr<runtime::Communicator> communicator_;
  std::vector<std::byte> own_;
  std::vector<std::byte> all_;
};

}  // namespace gradplan::run

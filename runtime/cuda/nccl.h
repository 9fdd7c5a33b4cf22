#pragma once

#include <memory>
#include <optional>

#include "runtime/cuda/replay.h"
#include "runtime/replicas/communicator.h"

namespace gradplan::runtime::cuda {

/// The replicas' GPUs, joined by NCCL, which is loaded here.
///
/// NCCL ends a communicator only when all of its ranks do so, and they drop their loaded plans at different
/// moments, or fail alone. So a destructor leaves it idle, for the next `Nccl` of the same ranks.
class Nccl {
 public:
  /// The one for this communicator and GPU. If there is none yet, all ranks must call this together. Throws
  /// UserError.
  static std::shared_ptr<Nccl> of(const std::shared_ptr<Communicator>& host, int device);

  Nccl(std::shared_ptr<Communicator> host, int device);
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  ~Nccl();

  /// The addresses are the GPU's. The stream may be capturing, if its graph is given to will_drop().
  void queue(const Exchange& exchange, CUstream stream) const;
  /// NCCL cannot abort while a graph holds its collectives, so wait() then resets these.
  void will_drop(std::weak_ptr<std::optional<Replay>> replay);

  /// Blocks the host until the event. Work behind a dead rank never ends, so it polls, and throws UserError
  /// after an error of NCCL's or the communicator's timeout.
  void wait(CUevent event);
  /// Throws UserError if wait() has.
  void require_contact() const;

  struct Link;

 private:
  void join();
  void abort();
  void check(int result, std::string_view action) const;

  std::shared_ptr<Communicator> host_;
  int ordinal_;
  std::unique_ptr<Link> link_;  ///< Null once it is aborted.
  std::vector<std::weak_ptr<std::optional<Replay>>> replays_;
};

}  // namespace gradplan::runtime::cuda

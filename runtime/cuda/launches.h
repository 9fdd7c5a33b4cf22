#pragma once

#include "runtime/arguments.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/nccl.h"
#include "runtime/cuda/tuning/tuner.h"

namespace gradplan::runtime::cuda {

/// What carries out a plan's launches.
struct Code {
  Code(Device& device, const plan::Plan& plan, bool is_deterministic);

  std::vector<CUfunction> functions;  ///< One for each of Plan::kernels.
  Tuner tuner;
  std::shared_ptr<Nccl> nccl;  ///< Joined before the first step with collectives.
};

/// A variant's launches, with every address settled. They can be queued once the tuner has decided.
class Launches {
 public:
  Launches(const Device& device, const plan::Plan& plan, const plan::Variant& variant, const Code& code,
           ArgumentTable arguments);
  Launches(const Launches&) = delete;
  Launches& operator=(const Launches&) = delete;
  ~Launches() = default;

  /// Allocates nothing and waits for nothing, so the stream may be capturing.
  void queue(size_t index, CUstream stream) const { queuers_[index](stream); }
  /// The name of the way that a tuned launch took when it was last queued. Empty for any other launch.
  std::string_view way_taken(size_t index) const { return ways_taken_[index]; }

 private:
  using Queuer = std::function<void(CUstream)>;

  ArgumentTable arguments_;
  std::vector<std::string_view> ways_taken_;
  std::vector<Queuer> queuers_;
};

}  // namespace gradplan::runtime::cuda

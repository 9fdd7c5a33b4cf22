#pragma once

#include <optional>

#include "runtime/arguments.h"
#include "runtime/cuda/blas.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/nccl.h"

namespace gradplan::runtime::cuda {

/// What carries out a plan's launches.
struct Code {
  Code(Device& device, const plan::Plan& plan);

  std::vector<CUfunction> functions;  ///< One for each of Plan::kernels.
  std::optional<Blas> blas;           ///< Loaded only for a plan with products: the library is very large.
  std::shared_ptr<Nccl> nccl;         ///< Joined before the first step with collectives.
};

/// A variant's launches, with every address and algorithm settled.
class Launches {
 public:
  Launches(const Device& device, const plan::Plan& plan, const plan::Variant& variant, const Code& code,
           ArgumentTable arguments);
  Launches(const Launches&) = delete;
  Launches& operator=(const Launches&) = delete;
  ~Launches() = default;

  /// Allocates nothing and waits for nothing, so the stream may be capturing.
  void queue(size_t index, CUstream stream) const { queuers_[index](stream); }
  /// Whether cuBLASLt carries out the launch, in the place of its kernel.
  bool uses_library(size_t index) const { return uses_library_[index]; }

 private:
  using Queuer = std::function<void(CUstream)>;

  ArgumentTable arguments_;
  std::vector<bool> uses_library_;
  std::vector<Queuer> queuers_;
};

}  // namespace gradplan::runtime::cuda

#pragma once

#include "plan/plan.h"
#include "runtime/cuda/algorithm.h"

/// What the runtime sees of the module that calls cuDNN. NVIDIA's cudnn-frontend makes that module larger
/// than the whole runtime, so it is loaded only for a plan with a convolution.
namespace gradplan::runtime::cuda {

constexpr const char* kDnnModule = "libgradplan_cudnn.so";

class DnnSession {
 public:
  DnnSession() = default;
  DnnSession(const DnnSession&) = delete;
  DnnSession& operator=(const DnnSession&) = delete;
  virtual ~DnnSession() = default;

  virtual size_t version() const = 0;
  /// Those that are deterministic, keep the precision and fit the workspace. They must not outlive the
  /// session.
  virtual AlgorithmSource algorithms(const plan::LibraryConvolution& convolution,
                                     std::span<const LibraryArgument> arguments) const = 0;
};

// `library` is cuDNN, as dlopen gave it. A process may only ever name one.
extern "C" {
/// Gives null if it does not start in the current context.
[[gnu::visibility("default")]] DnnSession* gradplan_open_dnn_session(void* library);
/// What the library finds wrong with the description of a convolution, or "". It needs no GPU.
[[gnu::visibility("default")]] const char* gradplan_check_convolution(
    void* library, const plan::LibraryConvolution* convolution, DType dtype);
}

}  // namespace gradplan::runtime::cuda

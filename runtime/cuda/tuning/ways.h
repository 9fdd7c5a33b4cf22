#pragma once

#include <map>
#include <optional>

#include "runtime/cuda/blas.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/dnn.h"

namespace gradplan::runtime::cuda {

constexpr std::string_view kFallbackWay = "kernel";

/// A launch whose action is a TunedCall.
struct TunedLaunch {
  const plan::Variant& variant;
  const plan::Launch& launch;
  const plan::TunedCall& call;

  const plan::Buffer& buffer(int64_t argument) const {
    return variant.buffers[launch.arguments[argument].buffer];
  }
};

/// Makes the ways of a plan's tuned launches. Each takes all of its launch's arguments, and is named by its
/// kind and perhaps more: "kernel", "tiling 1", "cublaslt 0", "cudnn eng3_k2=1". A library is loaded when it
/// is first needed, since each is very large.
class Ways {
 public:
  Ways(const Device& device, const plan::Plan& plan, std::span<const CUfunction> functions);

  Algorithm fallback(const TunedLaunch& tuned) const { return of_kernel(tuned, 0); }
  std::vector<Algorithm> tilings(const TunedLaunch& tuned) const;
  /// The first few that the library offers.
  AlgorithmSource of_library(const TunedLaunch& tuned);
  std::optional<Algorithm> named(const TunedLaunch& tuned, std::string_view name);

  /// Equal for two launches only if their ways are.
  uint64_t code_key_of(const TunedLaunch& tuned);
  /// That, with this kind of GPU and the version of the launch's library.
  uint64_t key_of(const TunedLaunch& tuned);

 private:
  Algorithm of_step(const plan::KernelStep& step) const;
  Algorithm of_kernel(const TunedLaunch& tuned, size_t index) const;
  const Blas& blas();
  const DnnSession* dnn();
  uint64_t digest_of(int64_t kernel);

  const Device& device_;
  const plan::Plan& plan_;
  std::span<const CUfunction> functions_;
  std::optional<Blas> blas_;
  std::optional<std::unique_ptr<DnnSession>> dnn_;
  std::map<std::string_view, uint64_t> digests_;  ///< Of each kernel's PTX, by its name.
};

}  // namespace gradplan::runtime::cuda

#pragma once

#include <cuda.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/tensor_type.h"

namespace gradplan::runtime::cuda {

/// One way to do some work, on any addresses.
struct Algorithm {
  std::string name;  ///< It means the same in every process, on one kind of GPU and version of a library.
  /// Allocates nothing and waits for nothing. Gives false if a library refuses.
  std::function<bool(std::span<void* const> arguments, CUstream)> queue;
};

/// Gives a library's algorithms for one call, the most promising first, and then no more. Some take long to
/// prepare, so each is made when asked for.
using AlgorithmSource = std::function<std::optional<Algorithm>()>;

inline AlgorithmSource each_of(std::vector<Algorithm> algorithms) {
  return [algorithms = std::move(algorithms), next = size_t{0}]() mutable {
    return next < algorithms.size() ? std::optional(algorithms[next++]) : std::nullopt;
  };
}

/// What a library may count on in an argument of its call, wherever that lies.
struct LibraryArgument {
  DType dtype = DType::f32;
  int64_t bytes = 0;
  int64_t alignment = 0;
};

}  // namespace gradplan::runtime::cuda

#pragma once

#include <memory>

#include "plan/plan.h"
#include "runtime/cuda/algorithm.h"

namespace gradplan::runtime::cuda {

/// The first copy of cuBLASLt that starts, if there is one. Needs a current context.
class Blas {
 public:
  Blas();

  /// 0 if it is absent.
  size_t version() const;
  /// There are none if it is absent, or refuses the product.
  AlgorithmSource algorithms(const plan::LibraryProduct& product,
                             std::span<const LibraryArgument> arguments) const;

  struct Library;

 private:
  std::shared_ptr<Library> library_;
};

}  // namespace gradplan::runtime::cuda

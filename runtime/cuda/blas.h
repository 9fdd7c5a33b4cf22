#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <span>

#include "plan/plan.h"

namespace gradplan::runtime::cuda {

/// The first copy of cuBLASLt that starts, if there is one. Needs a current context.
class Blas {
 public:
  /// Queues one product on a stream, as the plan describes it. Allocates nothing.
  using Product = std::function<void(CUstream)>;

  Blas();

  /// `arguments` are the device addresses of the launch's buffers. The result is empty if the library is
  /// absent or has no algorithm for this product.
  Product prepare(const plan::Variant& variant, const plan::Launch& launch,
                  const plan::LibraryProduct& product, std::span<void* const> arguments) const;

  struct Library;

 private:
  std::shared_ptr<Library> library_;
};

}  // namespace gradplan::runtime::cuda

#include "simulator/cublaslt/library.h"

namespace gradplan::simulator {

// Never destroyed, like the driver.
Library& Library::instance() {
  static auto* library = new Library;
  return *library;
}

cublasStatus_t library_call(const char* name, const std::function<void(Library&)>& body) noexcept {
  switch (api_call(name, [&] { body(Library::instance()); })) {
    case CUDA_SUCCESS: return CUBLAS_STATUS_SUCCESS;
    case CUDA_ERROR_INVALID_VALUE:
    case CUDA_ERROR_INVALID_HANDLE: return CUBLAS_STATUS_INVALID_VALUE;
    case CUDA_ERROR_NOT_INITIALIZED:
    case CUDA_ERROR_INVALID_CONTEXT: return CUBLAS_STATUS_NOT_INITIALIZED;
    case CUDA_ERROR_NOT_SUPPORTED: return CUBLAS_STATUS_NOT_SUPPORTED;
    default: return CUBLAS_STATUS_EXECUTION_FAILED;
  }
}

}  // namespace gradplan::simulator

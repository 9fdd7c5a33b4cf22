#pragma once

#include <cublasLt.h>

#include <array>
#include <functional>

#include "simulator/driver/driver.h"

namespace gradplan::simulator {

struct Layout {
  uint32_t type = CUDA_R_32F;
  int32_t order = CUBLASLT_ORDER_COL;
  uint64_t rows = 0;
  uint64_t columns = 0;
  int64_t leading_dimension = 0;
  int32_t batches = 1;
  int64_t batch_stride = 0;

  bool operator==(const Layout&) const = default;
};

struct Operation {
  int32_t compute_type = CUBLAS_COMPUTE_32F;
  int32_t scale_type = CUDA_R_32F;
  int32_t pointer_mode = CUBLASLT_POINTER_MODE_HOST;
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  int64_t bias_batch_stride = 0;
  int32_t bias_type = -1;  ///< -1 stands for D's.
};

struct Preference {
  uint64_t max_workspace_bytes = 0;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments{256, 256, 256, 256};  ///< Of A, B, C and D.
};

/// The process's cuBLASLt state. Use it only inside library_call().
struct Library {
  static Library& instance();

  Handles<cublasLtHandle_t, const Context*> handles{"cuBLASLt handle"};
  Handles<cublasLtMatrixLayout_t, Layout> layouts{"matrix layout"};
  Handles<cublasLtMatmulDesc_t, Operation> operations{"matmul descriptor"};
  Handles<cublasLtMatmulPreference_t, Preference> preferences{"matmul preference"};
};

/// The driver's api_call, with cuBLASLt's status codes.
cublasStatus_t library_call(const char* name, const std::function<void(Library&)>& body) noexcept;

}  // namespace gradplan::simulator

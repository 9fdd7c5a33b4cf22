// Handles and descriptors. As in the real library, values are checked only when a product uses them.

#include <cstring>

#include "simulator/cublaslt/library.h"

using namespace gradplan::simulator;

namespace {

/// The value passed to a SetAttribute function.
struct Value {
  int attribute;
  const void* bytes;
  size_t size;

  template <class T>
  void store_in(T& field) const {
    require(size == sizeof(T), "attribute {} takes {} bytes, not {}", attribute, sizeof(T), size);
    std::memcpy(static_cast<void*>(&field), &dereference(static_cast<const std::byte*>(bytes)), sizeof(T));
  }

  [[noreturn]] void reject() const {
    throw Misuse(CUDA_ERROR_NOT_SUPPORTED, fmt::format("attribute {} is not simulated", attribute));
  }
};

}  // namespace

size_t cublasLtGetVersion() { return CUBLAS_VERSION + Settings::current().library_patch(); }

const char* cublasLtGetStatusName(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS: return "CUBLAS_STATUS_SUCCESS";
    case CUBLAS_STATUS_NOT_INITIALIZED: return "CUBLAS_STATUS_NOT_INITIALIZED";
    case CUBLAS_STATUS_INVALID_VALUE: return "CUBLAS_STATUS_INVALID_VALUE";
    case CUBLAS_STATUS_NOT_SUPPORTED: return "CUBLAS_STATUS_NOT_SUPPORTED";
    case CUBLAS_STATUS_EXECUTION_FAILED: return "CUBLAS_STATUS_EXECUTION_FAILED";
    default: return "an unknown status";
  }
}

const char* cublasLtGetStatusString(cublasStatus_t status) { return cublasLtGetStatusName(status); }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return library_call(__func__, [&](Library& library) {
    dereference(handle) = library.handles.add(&Driver::instance().current_context());
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return library_call(__func__, [&](Library& library) { library.handles.remove(handle); });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading_dimension) {
  return library_call(__func__, [&](Library& library) {
    dereference(layout) = library.layouts.add(
        {.type = type, .rows = rows, .columns = columns, .leading_dimension = leading_dimension});
  });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return library_call(__func__, [&](Library& library) { library.layouts.remove(layout); });
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void* bytes,
                                                size_t size) {
  return library_call(__func__, [&](Library& library) {
    Layout& layout = library.layouts[handle];
    const Value value{attribute, bytes, size};
    switch (attribute) {
      case CUBLASLT_MATRIX_LAYOUT_TYPE: value.store_in(layout.type); break;
      case CUBLASLT_MATRIX_LAYOUT_ORDER: value.store_in(layout.order); break;
      case CUBLASLT_MATRIX_LAYOUT_ROWS: value.store_in(layout.rows); break;
      case CUBLASLT_MATRIX_LAYOUT_COLS: value.store_in(layout.columns); break;
      case CUBLASLT_MATRIX_LAYOUT_LD: value.store_in(layout.leading_dimension); break;
      case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: value.store_in(layout.batches); break;
      case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: value.store_in(layout.batch_stride); break;
      default: value.reject();
    }
  });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute_type,
                                        cudaDataType_t scale_type) {
  return library_call(__func__, [&](Library& library) {
    dereference(operation) = library.operations.add({.compute_type = compute_type, .scale_type = scale_type});
  });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return library_call(__func__, [&](Library& library) { library.operations.remove(operation); });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute, const void* bytes,
                                              size_t size) {
  return library_call(__func__, [&](Library& library) {
    Operation& operation = library.operations[handle];
    const Value value{attribute, bytes, size};
    switch (attribute) {
      case CUBLASLT_MATMUL_DESC_COMPUTE_TYPE: value.store_in(operation.compute_type); break;
      case CUBLASLT_MATMUL_DESC_SCALE_TYPE: value.store_in(operation.scale_type); break;
      case CUBLASLT_MATMUL_DESC_POINTER_MODE: value.store_in(operation.pointer_mode); break;
      case CUBLASLT_MATMUL_DESC_TRANSA: value.store_in(operation.transpose_a); break;
      case CUBLASLT_MATMUL_DESC_TRANSB: value.store_in(operation.transpose_b); break;
      case CUBLASLT_MATMUL_DESC_EPILOGUE: value.store_in(operation.epilogue); break;
      case CUBLASLT_MATMUL_DESC_BIAS_POINTER: value.store_in(operation.bias); break;
      case CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE: value.store_in(operation.bias_batch_stride); break;
      case CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE: value.store_in(operation.bias_type); break;
      default: value.reject();
    }
  });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return library_call(__func__,
                      [&](Library& library) { dereference(preference) = library.preferences.add({}); });
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return library_call(__func__, [&](Library& library) { library.preferences.remove(preference); });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* bytes, size_t size) {
  return library_call(__func__, [&](Library& library) {
    Preference& preference = library.preferences[handle];
    const Value value{attribute, bytes, size};
    switch (attribute) {
      case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: value.store_in(preference.max_workspace_bytes); break;
      case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: value.store_in(preference.reduction_schemes); break;
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: value.store_in(preference.alignments[0]); break;
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: value.store_in(preference.alignments[1]); break;
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: value.store_in(preference.alignments[2]); break;
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: value.store_in(preference.alignments[3]); break;
      default: value.reject();
    }
  });
}

#include "runtime/cuda/blas.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "runtime/cuda/shared_library.h"

namespace gradplan::runtime::cuda {

struct Blas::Library {
  explicit Library(const SharedLibrary& library) {
    const bool complete = library.find("cublasLtCreate", create) &&
                          library.find("cublasLtDestroy", destroy) &&
                          library.find("cublasLtGetVersion", get_version) &&
                          library.find("cublasLtMatmulDescCreate", create_operation) &&
                          library.find("cublasLtMatmulDescSetAttribute", set_operation) &&
                          library.find("cublasLtMatmulDescDestroy", destroy_operation) &&
                          library.find("cublasLtMatrixLayoutCreate", create_layout) &&
                          library.find("cublasLtMatrixLayoutSetAttribute", set_layout) &&
                          library.find("cublasLtMatrixLayoutDestroy", destroy_layout) &&
                          library.find("cublasLtMatmulPreferenceCreate", create_preference) &&
                          library.find("cublasLtMatmulPreferenceSetAttribute", set_preference) &&
                          library.find("cublasLtMatmulPreferenceDestroy", destroy_preference) &&
                          library.find("cublasLtMatmulAlgoGetHeuristic", get_heuristic) &&
                          library.find("cublasLtMatmul", multiply);
    if (complete && create(&handle) != CUBLAS_STATUS_SUCCESS) handle = nullptr;
  }
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library() {
    if (handle != nullptr) destroy(handle);
  }

  cublasLtHandle_t handle = nullptr;
  decltype(&cublasLtCreate) create = nullptr;
  decltype(&cublasLtDestroy) destroy = nullptr;
  decltype(&cublasLtGetVersion) get_version = nullptr;
  decltype(&cublasLtMatmulDescCreate) create_operation = nullptr;
  decltype(&cublasLtMatmulDescSetAttribute) set_operation = nullptr;
  decltype(&cublasLtMatmulDescDestroy) destroy_operation = nullptr;
  decltype(&cublasLtMatrixLayoutCreate) create_layout = nullptr;
  decltype(&cublasLtMatrixLayoutSetAttribute) set_layout = nullptr;
  decltype(&cublasLtMatrixLayoutDestroy) destroy_layout = nullptr;
  decltype(&cublasLtMatmulPreferenceCreate) create_preference = nullptr;
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference = nullptr;
  decltype(&cublasLtMatmulPreferenceDestroy) destroy_preference = nullptr;
  decltype(&cublasLtMatmulAlgoGetHeuristic) get_heuristic = nullptr;
  decltype(&cublasLtMatmul) multiply = nullptr;
};

namespace {

constexpr int kMaxAlgorithms = 4;

struct Refusal {};

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw Refusal();
}

template <class Setter, class Descriptor, class Attribute, class Value>
void set(Setter setter, const Descriptor& descriptor, Attribute attribute, Value value) {
  check(setter(descriptor.get(), attribute, static_cast<const void*>(&value), sizeof value));
}

/// The transpose of one of the plan's matrices, in cuBLASLt's column-major terms.
struct Operand {
  Operand(const Blas::Library& library, const plan::Matrix& matrix, int64_t batch, int64_t rows,
          int64_t columns, const LibraryArgument& argument)
      : offset(matrix.offset * byte_size(argument.dtype)) {
    const DType dtype = argument.dtype;
    // Row-major memory already reads as the transpose. Column-major memory has to be transposed.
    const bool row_major = matrix.column_stride == 1 && (matrix.row_stride >= columns || rows == 1);
    operation = row_major ? CUBLAS_OP_N : CUBLAS_OP_T;
    const int64_t height = row_major ? columns : rows;
    const int64_t leading = std::max(height, row_major ? matrix.row_stride : matrix.column_stride);
    cublasLtMatrixLayout_t created = nullptr;
    check(library.create_layout(&created,
                                dtype == DType::bf16  ? CUDA_R_16BF
                                : dtype == DType::f16 ? CUDA_R_16F
                                                      : CUDA_R_32F,
                                height, row_major ? rows : columns, leading));
    layout.reset(created, library.destroy_layout);

    uint64_t address_bits = offset | argument.alignment;
    if (batch > 1) {
      set(library.set_layout, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
      set(library.set_layout, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
      address_bits |= matrix.batch_stride * byte_size(dtype);
    }
    alignment = 1U << std::countr_zero(address_bits);
  }

  std::byte* in(void* buffer) const { return static_cast<std::byte*>(buffer) + offset; }

  int64_t offset;  ///< In bytes.
  int32_t operation;
  uint32_t alignment;  ///< In bytes, of every matrix of the batch.
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> layout;
};

std::vector<Algorithm> find_algorithms(const std::shared_ptr<Blas::Library>& shared,
                                       const plan::LibraryProduct& product,
                                       std::span<const LibraryArgument> arguments) {
  const Blas::Library& library = *shared;
  const auto operand = [&](int64_t argument, const plan::Matrix& matrix, int64_t rows, int64_t columns) {
    return Operand(library, matrix, product.batch, rows, columns, arguments[argument]);
  };

  // A row-major c = a b is the column-major c' = b' a', so the operands swap. The bias then runs down the
  // columns, as the library wants.
  const Operand left = operand(1, product.b, product.k, product.n);
  const Operand right = operand(0, product.a, product.m, product.k);
  const Operand result = operand(2, product.c, product.m, product.n);
  const int64_t summand = product.addend >= 0 ? product.addend : 2;
  const Operand addend = operand(summand, product.c, product.m, product.n);
  const uint64_t workspace_bytes = product.workspace >= 0 ? arguments[product.workspace].bytes : 0;
  if (result.operation != CUBLAS_OP_N) return {};

  cublasLtMatmulDesc_t new_operation = nullptr;
  check(library.create_operation(
      &new_operation, product.allows_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const std::shared_ptr<cublasLtMatmulDescOpaque_t> operation(new_operation, library.destroy_operation);
  set(library.set_operation, operation, CUBLASLT_MATMUL_DESC_TRANSA, left.operation);
  set(library.set_operation, operation, CUBLASLT_MATMUL_DESC_TRANSB, right.operation);
  if (product.bias >= 0) {
    set(library.set_operation, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
    // The heuristic looks only at this address's alignment.
    set(library.set_operation, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
        arguments[product.bias].alignment);
  }

  cublasLtMatmulPreference_t new_preference = nullptr;
  check(library.create_preference(&new_preference));
  const std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> preference(new_preference,
                                                                     library.destroy_preference);
  set(library.set_preference, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // The other schemes keep partial sums in the result, in an order that may vary.
  set(library.set_preference, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(library.set_preference, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, left.alignment);
  set(library.set_preference, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, right.alignment);
  set(library.set_preference, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, addend.alignment);
  set(library.set_preference, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result.alignment);

  std::array<cublasLtMatmulHeuristicResult_t, kMaxAlgorithms> best{};
  int found = 0;
  check(library.get_heuristic(library.handle, operation.get(), left.layout.get(), right.layout.get(),
                              result.layout.get(), result.layout.get(), preference.get(), kMaxAlgorithms,
                              best.data(), &found));
  std::vector<Algorithm> algorithms;
  for (int i = 0; i < found; ++i) {
    if (best.at(i).state != CUBLAS_STATUS_SUCCESS) continue;
    const auto queue = [=, algorithm = best.at(i).algo](std::span<void* const> at, CUstream stream) {
      const float one = 1;
      const float beta = product.addend >= 0 ? 1 : 0;
      if (product.bias >= 0 && shared->set_operation(operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                                     static_cast<const void*>(&at[product.bias]),
                                                     sizeof(void*)) != CUBLAS_STATUS_SUCCESS)
        return false;
      return shared->multiply(shared->handle, operation.get(), &one, left.in(at[1]), left.layout.get(),
                              right.in(at[0]), right.layout.get(), &beta, addend.in(at[summand]),
                              result.layout.get(), result.in(at[2]), result.layout.get(), &algorithm,
                              product.workspace >= 0 ? at[product.workspace] : nullptr, workspace_bytes,
                              stream) == CUBLAS_STATUS_SUCCESS;
    };
    algorithms.push_back({std::to_string(i), queue});
  }
  return algorithms;
}

}  // namespace

// A copy can load and yet not start, as one for a newer CUDA than the driver's does.
Blas::Blas() {
  for (const std::string& place : places_of_blas()) {
    library_ = std::make_shared<Library>(SharedLibrary({place}));
    if (library_->handle != nullptr) return;
  }
}

size_t Blas::version() const { return library_->handle != nullptr ? library_->get_version() : 0; }

AlgorithmSource Blas::algorithms(const plan::LibraryProduct& product,
                                 std::span<const LibraryArgument> arguments) const {
  if (library_->handle == nullptr || product.batch > std::numeric_limits<int32_t>::max()) return each_of({});
  try {
    return each_of(find_algorithms(library_, product, arguments));
  } catch (const Refusal&) {
    return each_of({});
  }
}

}  // namespace gradplan::runtime::cuda

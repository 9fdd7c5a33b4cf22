// The heuristic and the product. The one algorithm relies on everything that the preference promised.

#include <bit>
#include <cstring>

#include "tests/simulator/cublaslt/library.h"
#include "tests/simulator/cublaslt/product.h"

using namespace gradplan::simulator;

namespace {

constexpr uint64_t kWorkspaceAlignment = 256;

/// What a cublasLtMatmulAlgo_t holds.
struct Algorithm {
  static constexpr uint64_t kMagic = 0x6f676c616d6973;

  uint64_t magic = kMagic;
  Preference preference;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

using Layouts = std::array<cublasLtMatrixLayout_t, 4>;

Context& context_of(Library& library, cublasLtHandle_t handle) {
  Driver::instance().check_sticky_error();
  Context& context = Driver::instance().current_context();
  require(library.handles[handle] == &context, "the handle was created in another context");
  return context;
}

Matrices describe(const Layout& layout, int32_t transposition, const char* name) {
  require(layout.type == CUDA_R_32F, CUDA_ERROR_NOT_SUPPORTED, "{} is not f32, the only simulated type",
          name);
  require(layout.order == CUBLASLT_ORDER_COL || layout.order == CUBLASLT_ORDER_ROW, "{} has the order {}",
          name, layout.order);
  require(transposition == CUBLAS_OP_N || transposition == CUBLAS_OP_T, "{} has the operation {}", name,
          transposition);
  require(std::min(layout.rows, layout.columns) > 0 && std::max(layout.rows, layout.columns) <= INT32_MAX,
          "{} is {} by {}", name, layout.rows, layout.columns);
  require(layout.batches > 0 && layout.batch_stride >= 0, "{} has {} batches, {} elements apart", name,
          layout.batches, layout.batch_stride);

  const bool by_columns = layout.order == CUBLASLT_ORDER_COL;
  Matrices matrices{.batches = layout.batches,
                    .rows = static_cast<int64_t>(layout.rows),
                    .columns = static_cast<int64_t>(layout.columns),
                    .batch_stride = layout.batch_stride,
                    .row_stride = by_columns ? 1 : layout.leading_dimension,
                    .column_stride = by_columns ? layout.leading_dimension : 1};
  require(layout.leading_dimension >= (by_columns ? matrices.rows : matrices.columns),
          "{} is {} by {}, which its leading dimension of {} cannot hold", name, layout.rows, layout.columns,
          layout.leading_dimension);
  if (transposition == CUBLAS_OP_T) {
    std::swap(matrices.rows, matrices.columns);
    std::swap(matrices.row_stride, matrices.column_stride);
  }
  return matrices;
}

Product describe(Library& library, cublasLtMatmulDesc_t handle, const Layouts& layouts) {
  const Operation& operation = library.operations[handle];
  require((operation.compute_type == CUBLAS_COMPUTE_32F ||
           operation.compute_type == CUBLAS_COMPUTE_32F_PEDANTIC) &&
              operation.scale_type == CUDA_R_32F && operation.pointer_mode == CUBLASLT_POINTER_MODE_HOST &&
              operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT,
          CUDA_ERROR_NOT_SUPPORTED,
          "only f32 products with scales on the host and no epilogue are simulated");
  const Matrices a = describe(library.layouts[layouts[0]], operation.transpose_a, "A");
  const Matrices b = describe(library.layouts[layouts[1]], operation.transpose_b, "B");
  const Matrices c = describe(library.layouts[layouts[2]], CUBLAS_OP_N, "C");
  const Matrices d = describe(library.layouts[layouts[3]], CUBLAS_OP_N, "D");
  require(a.columns == b.rows && a.rows == d.rows && b.columns == d.columns && c.rows == d.rows &&
              c.columns == d.columns,
          "the shapes do not agree: A is {}x{}, B {}x{}, C {}x{} and D {}x{}", a.rows, a.columns, b.rows,
          b.columns, c.rows, c.columns, d.rows, d.columns);
  require(a.batches == d.batches && b.batches == d.batches && c.batches == d.batches,
          "the batch counts differ");
  return {a, b, c, d};
}

Preference promises_of(const cublasLtMatmulAlgo_t* opaque) {
  Algorithm algorithm;
  if (opaque != nullptr) std::memcpy(static_cast<void*>(&algorithm), opaque, sizeof(algorithm));
  require(algorithm.magic == Algorithm::kMagic, "the algorithm did not come from the heuristic");
  return algorithm.preference;
}

void locate(Matrices& matrices, const void* pointer, uint32_t alignment, const char* name, Context& context) {
  const auto address = std::bit_cast<uint64_t>(pointer);
  require(address % alignment == 0,
          "{} is at {:#x}, but the algorithm was chosen for an alignment of {} bytes", name, address,
          alignment);
  matrices.place = context.memory.locate(address, matrices.span_bytes(), name);
}

}  // namespace

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference_handle, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results, int* count) {
  return library_call(__func__, [&](Library& library) {
    const Context& context = context_of(library, handle);
    describe(library, operation, {a, b, c, d});
    const Preference& preference = library.preferences[preference_handle];
    require(wanted > 0, "no algorithm is asked for");
    require((preference.reduction_schemes & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
            "the preference lets partial sums be kept in the output; allow only "
            "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE");
    for (const uint32_t alignment : preference.alignments) {
      require(std::has_single_bit(alignment) && alignment >= sizeof(float), "{} is no alignment for f32",
              alignment);
    }
    dereference(count) = context.settings.has_cublaslt_algorithms ? 1 : 0;
    if (*count == 0) return;
    const Algorithm algorithm{.preference = preference};
    dereference(results) = {
        .workspaceSize = preference.max_workspace_bytes, .state = CUBLAS_STATUS_SUCCESS, .wavesCount = 1};
    std::memcpy(&results->algo, &algorithm, sizeof(algorithm));
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  return library_call(__func__, [&](Library& library) {
    Context& context = context_of(library, handle);
    if (!context.settings.has_cublaslt_algorithms) throw Refusal(CUDA_ERROR_NOT_SUPPORTED);
    Product product = describe(library, operation, {a_layout, b_layout, c_layout, d_layout});
    product.alpha = dereference(static_cast<const float*>(alpha));
    product.beta = dereference(static_cast<const float*>(beta));

    const Preference promised = promises_of(algorithm);
    locate(product.a, a, promised.alignments[0], "A", context);
    locate(product.b, b, promised.alignments[1], "B", context);
    if (c != nullptr || product.beta != 0) locate(product.c, c, promised.alignments[2], "C", context);
    locate(product.d, d, promised.alignments[3], "D", context);
    require(c != d || library.layouts[c_layout] == library.layouts[d_layout],
            "C and D are one buffer, but have different layouts");

    const auto workspace_address = std::bit_cast<uint64_t>(workspace);
    require(workspace_bytes >= promised.max_workspace_bytes,
            "the workspace has {} bytes, but the algorithm needs {}", workspace_bytes,
            promised.max_workspace_bytes);
    require(workspace_address % kWorkspaceAlignment == 0, "the workspace is not aligned to 256 bytes");
    if (workspace_bytes != 0)
      product.workspace = context.memory.locate(workspace_address, workspace_bytes, "the workspace");
    product.workspace_bytes = workspace_bytes;

    context.enqueue(stream, [product] { run_product(product); });
  });
}

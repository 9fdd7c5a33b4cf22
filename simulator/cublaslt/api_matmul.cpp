// The heuristic and the product. The one algorithm relies on everything that the preference promised.

#include <bit>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "simulator/cublaslt/library.h"
#include "simulator/cublaslt/product.h"
#include "simulator/driver/flaws.h"

using namespace gradplan::simulator;

namespace {

constexpr uint64_t kWorkspaceAlignment = 256;
constexpr uint64_t kFullBiasAlignment = 16;

/// What a cublasLtMatmulAlgo_t holds.
struct Algorithm {
  static constexpr uint64_t kMagic = 0x6f676c616d6973;

  uint64_t magic = kMagic;
  Preference preference;
  uint32_t kind = 0;            ///< See kind_of().
  uint32_t bias_alignment = 1;  ///< Of the pointer that the heuristic saw.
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
  require(layout.type == CUDA_R_32F || layout.type == CUDA_R_16BF || layout.type == CUDA_R_16F,
          CUDA_ERROR_NOT_SUPPORTED, "{} is not f32, bf16 or f16, the simulated types", name);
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
                    .column_stride = by_columns ? layout.leading_dimension : 1,
                    .element = layout.type == CUDA_R_16BF  ? Element::bf16
                               : layout.type == CUDA_R_16F ? Element::f16
                                                           : Element::f32};
  require(layout.leading_dimension >= (by_columns ? matrices.rows : matrices.columns),
          "{} is {} by {}, which its leading dimension of {} cannot hold", name, layout.rows, layout.columns,
          layout.leading_dimension);
  if (transposition == CUBLAS_OP_T) {
    std::swap(matrices.rows, matrices.columns);
    std::swap(matrices.row_stride, matrices.column_stride);
  }
  return matrices;
}

FactorRounding rounding_of(const Operation& operation, const Matrices& factor) {
  const int32_t type = operation.compute_type;
  if (type == CUBLAS_COMPUTE_32F || type == CUBLAS_COMPUTE_32F_PEDANTIC) return FactorRounding::none;
  require(type == CUBLAS_COMPUTE_32F_FAST_TF32 || type == CUBLAS_COMPUTE_32F_FAST_16BF,
          CUDA_ERROR_NOT_SUPPORTED, "the compute type {} is not simulated", type);
  require(factor.element == Element::f32, CUDA_ERROR_NOT_SUPPORTED,
          "16-bit matrices need the compute type CUBLAS_COMPUTE_32F");
  if (type == CUBLAS_COMPUTE_32F_FAST_16BF) return FactorRounding::bf16;
  const char* setting = std::getenv("NVIDIA_TF32_OVERRIDE");
  return setting != nullptr && std::string_view(setting) == "0" ? FactorRounding::none : FactorRounding::tf32;
}

void describe_epilogue(const Operation& operation, const Layout& d_layout, Product& product) {
  if (operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT) return;
  const uint32_t activation = operation.epilogue & ~uint32_t{CUBLASLT_EPILOGUE_BIAS};
  require(operation.epilogue == CUBLASLT_EPILOGUE_BIAS || activation == CUBLASLT_EPILOGUE_RELU ||
              activation == CUBLASLT_EPILOGUE_GELU,
          CUDA_ERROR_NOT_SUPPORTED, "the epilogue {} is not simulated", operation.epilogue);
  require(d_layout.order == CUBLASLT_ORDER_COL, CUDA_ERROR_NOT_SUPPORTED,
          "an epilogue needs a column-major D");
  if (activation != 0)
    product.activation = activation == CUBLASLT_EPILOGUE_RELU ? Activation::relu : Activation::gelu;
  if (activation == operation.epilogue) return;

  require(operation.bias_type == -1 || static_cast<uint32_t>(operation.bias_type) == d_layout.type,
          CUDA_ERROR_NOT_SUPPORTED, "the bias must have the type of D");
  require(operation.bias_batch_stride >= 0, "the bias has a batch stride of {}", operation.bias_batch_stride);
  product.bias = {.batches = product.d.batches,
                  .rows = product.d.rows,
                  .columns = 1,
                  .batch_stride = operation.bias_batch_stride,
                  .row_stride = 1,
                  .element = product.d.element};
}

Product describe(Library& library, cublasLtMatmulDesc_t handle, const Layouts& layouts) {
  const Operation& operation = library.operations[handle];
  require(operation.scale_type == CUDA_R_32F && operation.pointer_mode == CUBLASLT_POINTER_MODE_HOST,
          CUDA_ERROR_NOT_SUPPORTED, "only f32 scales on the host are simulated");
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
  require(a.element == b.element && c.element == d.element &&
              (d.element == a.element || d.element == Element::f32),
          CUDA_ERROR_NOT_SUPPORTED, "A and B must have one type, and C and D that one or f32");
  Product product{.a = a, .b = b, .c = c, .d = d, .rounding = rounding_of(operation, a)};
  describe_epilogue(operation, library.layouts[layouts[3]], product);
  return product;
}

/// An algorithm is one kernel, so it serves only products that agree in all of this.
uint32_t kind_of(const Product& product) {
  uint32_t kind = 0;
  for (const int part : {static_cast<int>(product.a.element), static_cast<int>(product.d.element),
                         int{product.bias.has_value()}, static_cast<int>(product.rounding),
                         static_cast<int>(product.activation)}) {
    kind = 4 * kind + part;
  }
  return kind;
}

Algorithm algorithm_for(const Product& product, const cublasLtMatmulAlgo_t* opaque) {
  Algorithm algorithm{.kind = kind_of(product)};
  if (opaque != nullptr) std::memcpy(static_cast<void*>(&algorithm), opaque, sizeof(algorithm));
  require(algorithm.magic == Algorithm::kMagic, "the algorithm did not come from the heuristic");
  require(algorithm.kind == kind_of(product), "the algorithm was chosen for other types or another epilogue");
  return algorithm;
}

void locate(Matrices& matrices, const void* pointer, uint32_t alignment, const char* name, Context& context) {
  const auto address = std::bit_cast<uint64_t>(pointer);
  require(address % alignment == 0,
          "{} is at {:#x}, but the algorithm was chosen for an alignment of {} bytes", name, address,
          alignment);
  require(address % matrices.element_bytes() == 0, "{} is at {:#x}, which does not suit its type", name,
          address);
  require(matrices.batches == 1 || matrices.offset(1, 0, 0) % alignment == 0,
          "the batches of {} are {} bytes apart, but the algorithm was chosen for an alignment of {}", name,
          matrices.offset(1, 0, 0), alignment);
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
    const Product product = describe(library, operation, {a, b, c, d});
    const Preference& preference = library.preferences[preference_handle];
    require(wanted > 0, "no algorithm is asked for");
    require((preference.reduction_schemes & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
            "the preference lets partial sums be kept in the output; allow only "
            "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE");
    for (const uint32_t alignment : preference.alignments) {
      require(std::has_single_bit(alignment) && alignment >= product.a.element_bytes(),
              "{} is no alignment for these matrices", alignment);
    }
    if (Settings::current().flaw == Flaw::refuses) throw Refusal(CUDA_ERROR_NOT_SUPPORTED);
    dereference(count) = context.settings.has_cublaslt_algorithms ? 1 : 0;
    if (*count == 0) return;
    // A null bias looks perfectly aligned, to the real heuristic too.
    const uint64_t bias = std::bit_cast<uint64_t>(library.operations[operation].bias) | kFullBiasAlignment;
    const Algorithm algorithm{
        .preference = preference, .kind = kind_of(product), .bias_alignment = 1U << std::countr_zero(bias)};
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

    const Algorithm chosen = algorithm_for(product, algorithm);
    const Preference& promised = chosen.preference;
    locate(product.a, a, promised.alignments[0], "A", context);
    locate(product.b, b, promised.alignments[1], "B", context);
    if (c != nullptr || product.beta != 0) locate(product.c, c, promised.alignments[2], "C", context);
    locate(product.d, d, promised.alignments[3], "D", context);
    if (product.bias)
      locate(*product.bias, library.operations[operation].bias, chosen.bias_alignment, "the bias", context);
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

    Footprint footprint{
        "cublasLtMatmul",
        {reading(product.a.place, product.a.span_bytes()), reading(product.b.place, product.b.span_bytes()),
         writing(product.d.place, product.d.span_bytes()), writing(product.workspace, workspace_bytes)}};
    if (product.beta != 0) footprint.touches.push_back(reading(product.c.place, product.c.span_bytes()));
    if (product.bias) footprint.touches.push_back(reading(product.bias->place, product.bias->span_bytes()));
    product.is_wrong = Settings::current().flaw == Flaw::wrong;
    if (Settings::current().flaw == Flaw::imprecise) product.rounding = FactorRounding::tf32;
    enqueue_library_work(context, stream, [product] { run_product(product); }, std::move(footprint));
  });
}

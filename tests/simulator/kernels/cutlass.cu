// Tensor-core kernels whose index arithmetic is all CUTLASS's. Each takes its operands, its result and a list
// of sizes, and works in tiles of 64 by 64 with 128 threads.

#include <cutlass/conv/kernel/default_conv2d_fprop.h>
#include <cutlass/gemm/device/gemm.h>

using cutlass::bfloat16_t;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using cutlass::layout::TensorNHWC;
using Epilogue = cutlass::epilogue::thread::LinearCombination<float, 4, float, float,
                                                              cutlass::epilogue::thread::ScaleType::Nothing>;
using Swizzle = cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>;

constexpr int kStages = 3;

template <class Kernel>
__device__ void run(const typename Kernel::Params& params) {
  extern __shared__ __align__(128) char shared[];
  Kernel()(params, *reinterpret_cast<typename Kernel::SharedStorage*>(shared));
}

template <class T, class LayoutA, class LayoutB>
__device__ void multiply(T* a, T* b, float* d, const int* sizes) {
  constexpr int kDepth = 64 / sizeof(T);
  using Kernel = typename cutlass::gemm::device::Gemm<
      T, LayoutA, T, LayoutB, float, RowMajor, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
      GemmShape<64, 64, kDepth>, GemmShape<32, 32, kDepth>, GemmShape<16, 8, kDepth / 2>, Epilogue, Swizzle,
      kStages>::GemmKernel;
  const int m = sizes[0];
  const int n = sizes[1];
  const int k = sizes[2];
  run<Kernel>({{m, n, k},
               {static_cast<int>(gridDim.x), static_cast<int>(gridDim.y), 1},
               {a, LayoutA::packed({m, k})},
               {b, LayoutB::packed({k, n})},
               {d, RowMajor(n)},
               {d, RowMajor(n)}});
}

extern "C" {

__global__ void bf16_rows_by_columns(bfloat16_t* a, bfloat16_t* b, float* d, const int* sizes) {
  multiply<bfloat16_t, RowMajor, ColumnMajor>(a, b, d, sizes);
}
__global__ void bf16_columns_by_rows(bfloat16_t* a, bfloat16_t* b, float* d, const int* sizes) {
  multiply<bfloat16_t, ColumnMajor, RowMajor>(a, b, d, sizes);
}
__global__ void tf32_rows_by_columns(float* a, float* b, float* d, const int* sizes) {
  multiply<float, RowMajor, ColumnMajor>(a, b, d, sizes);
}

// One square image, channels last, and 3 by 3 filters with a padding of 1. Sizes: side, filters, channels.
__global__ void bf16_convolution(bfloat16_t* image, bfloat16_t* filters, float* out, const int* sizes) {
  using Kernel = cutlass::conv::kernel::DefaultConv2dFprop<
      bfloat16_t, TensorNHWC, bfloat16_t, TensorNHWC, float, TensorNHWC, float,
      cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, GemmShape<64, 64, 32>, GemmShape<32, 32, 32>,
      GemmShape<16, 8, 16>, Epilogue, Swizzle, kStages, cutlass::arch::OpMultiplyAdd,
      cutlass::conv::IteratorAlgorithm::kAnalytic>::Kernel;
  const int side = sizes[0];
  const cutlass::conv::Conv2dProblemSize problem(1, side, side, sizes[2], sizes[1], 3, 3, side, side, 1, 1, 1,
                                                 1, 1, 1, cutlass::conv::Mode::kCrossCorrelation);
  const TensorNHWC out_layout = TensorNHWC::packed(problem.output_extent());
  run<Kernel>(Kernel::Arguments(problem, {image, TensorNHWC::packed(problem.activation_extent())},
                                {filters, TensorNHWC::packed(problem.filter_extent())}, {out, out_layout},
                                {out, out_layout}, {}));
}

}  // extern "C"

// Kernels whose logic is NVIDIA's: CUB's block algorithms and the toolkit's math library.

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

constexpr int kThreads = 128;

template <class T, cub::BlockReduceAlgorithm kAlgorithm>
__device__ void sum_first(const T* in, T* out, int count) {
  using Reduce = cub::BlockReduce<T, kThreads, kAlgorithm>;
  __shared__ typename Reduce::TempStorage storage;
  const T sum = Reduce(storage).Sum(in[blockIdx.x * kThreads + threadIdx.x], count);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

template <class T, cub::BlockScanAlgorithm kAlgorithm>
__device__ void scan(const T* in, T* out) {
  using Scan = cub::BlockScan<T, kThreads, kAlgorithm>;
  __shared__ typename Scan::TempStorage storage;
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  T sum;
  Scan(storage).ExclusiveSum(in[index], sum);
  out[index] = sum;
}

template <class T>
__device__ void math(const T* in, T* out) {
  const T x = in[threadIdx.x];
  const T results[] = {exp(x),           log(fabs(x)),    tanh(x),       erf(x),
                       sin(x * 1048576), pow(fabs(x), x), rsqrt(fabs(x))};
  for (int i = 0; i < 7; ++i) out[7 * threadIdx.x + i] = results[i];
}

extern "C" {

__global__ void sum_i32(const int* in, int* out) {
  sum_first<int, cub::BLOCK_REDUCE_WARP_REDUCTIONS>(in, out, kThreads);
}
__global__ void sum_100_f32(const float* in, float* out) {
  sum_first<float, cub::BLOCK_REDUCE_WARP_REDUCTIONS>(in, out, 100);
}
__global__ void sum_100_f64(const double* in, double* out) {
  sum_first<double, cub::BLOCK_REDUCE_RAKING>(in, out, 100);
}
__global__ void scan_i32(const int* in, int* out) { scan<int, cub::BLOCK_SCAN_RAKING>(in, out); }
__global__ void scan_f64(const double* in, double* out) { scan<double, cub::BLOCK_SCAN_WARP_SCANS>(in, out); }
__global__ void math_f32(const float* in, float* out) { math(in, out); }
__global__ void math_f64(const double* in, double* out) { math(in, out); }

__global__ void sort_i32(int* data) {
  using Sort = cub::BlockRadixSort<int, kThreads, 2>;
  __shared__ Sort::TempStorage storage;
  int keys[] = {data[2 * threadIdx.x], data[2 * threadIdx.x + 1]};
  Sort(storage).Sort(keys);
  data[2 * threadIdx.x] = keys[0];
  data[2 * threadIdx.x + 1] = keys[1];
}

}  // extern "C"

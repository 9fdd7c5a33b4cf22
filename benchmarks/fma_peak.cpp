// Prints the f32 GFLOP/s of a loop of independent FMAs that touches no memory: the limit for any product.
// Usage: fma-peak x86-64-v3|x86-64-v4 THREADS

#include <immintrin.h>

#include <chrono>
#include <string_view>
#include <thread>
#include <vector>

#include "support/error.h"
#include "support/parse_number.h"

namespace {

constexpr int64_t kRounds = 40'000'000;
// Enough to cover the latency of two FMA units, and few enough for AVX2's registers.
constexpr int kSums = 12;

// The empty assembly keeps each sum in a register, and the compiler from working out its value.
[[gnu::target("avx2,fma")]] void spin_avx2() {
  __m256 sums[kSums] = {};
  const __m256 factor = _mm256_set1_ps(0.5F);
  for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (__m256& sum : sums) {
      sum = _mm256_fmadd_ps(sum, factor, factor);
      asm volatile("" : "+x"(sum));
    }
  }
}

[[gnu::target("avx512f")]] void spin_avx512() {
  __m512 sums[kSums] = {};
  const __m512 factor = _mm512_set1_ps(0.5F);
  for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (__m512& sum : sums) {
      sum = _mm512_fmadd_ps(sum, factor, factor);
      asm volatile("" : "+v"(sum));
    }
  }
}

double gigaflops(bool avx512, int threads) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::jthread> workers;
  workers.reserve(threads);
  for (int i = 0; i < threads; ++i) workers.emplace_back(avx512 ? spin_avx512 : spin_avx2);
  workers.clear();
  const std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
  return static_cast<double>(kRounds * kSums * (avx512 ? 16 : 8) * 2 * threads) / elapsed.count();
}

}  // namespace

int main(int argc, char** argv) {
  return gradplan::run_program("fma-peak", [&] {
    const std::optional<int> threads = argc == 3 ? gradplan::parse_number<int>(argv[2]) : std::nullopt;
    gradplan::user_check(threads > 0, "usage: fma-peak x86-64-v3|x86-64-v4 THREADS");
    fmt::print("{:.1f}\n", gigaflops(std::string_view(argv[1]) == "x86-64-v4", *threads));
    return 0;
  });
}

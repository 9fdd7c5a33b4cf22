#include "runtime/cpu/features.h"

#include <cpuid.h>

#include <array>
#include <cstdint>

namespace gradplan {
namespace {

enum Register : uint8_t { eax, ebx, ecx, edx };

/// Bits of XCR0: the registers that the operating system must save for an instruction set to be usable.
constexpr uint64_t kYmmState = 0x06;
constexpr uint64_t kZmmState = 0xe6;

struct Feature {
  std::string_view name;
  unsigned leaf;
  unsigned subleaf;
  Register where;
  unsigned mask;
  uint64_t saved_state = 0;
};

// CPUID is read directly because __builtin_cpu_supports knows different names in different compilers.
constexpr Feature kSavesState{"osxsave", 1, 0, ecx, bit_OSXSAVE};
constexpr auto kFeatures = std::to_array<Feature>({
    {"sse", 1, 0, edx, bit_SSE},
    {"sse2", 1, 0, edx, bit_SSE2},
    {"sse3", 1, 0, ecx, bit_SSE3},
    {"ssse3", 1, 0, ecx, bit_SSSE3},
    {"sse4.1", 1, 0, ecx, bit_SSE4_1},
    {"sse4.2", 1, 0, ecx, bit_SSE4_2},
    {"popcnt", 1, 0, ecx, bit_POPCNT},
    {"movbe", 1, 0, ecx, bit_MOVBE},
    {"lzcnt", 0x80000001, 0, ecx, bit_LZCNT},
    {"bmi", 7, 0, ebx, bit_BMI},
    {"bmi2", 7, 0, ebx, bit_BMI2},
    {"avx", 1, 0, ecx, bit_AVX, kYmmState},
    {"f16c", 1, 0, ecx, bit_F16C, kYmmState},
    {"fma", 1, 0, ecx, bit_FMA, kYmmState},
    {"avx2", 7, 0, ebx, bit_AVX2, kYmmState},
    {"avx512f", 7, 0, ebx, bit_AVX512F, kZmmState},
    {"avx512cd", 7, 0, ebx, bit_AVX512CD, kZmmState},
    {"avx512dq", 7, 0, ebx, bit_AVX512DQ, kZmmState},
    {"avx512bw", 7, 0, ebx, bit_AVX512BW, kZmmState},
    {"avx512vl", 7, 0, ebx, bit_AVX512VL, kZmmState},
    {"avx512vbmi", 7, 0, ecx, bit_AVX512VBMI, kZmmState},
    {"avx512vnni", 7, 0, ecx, bit_AVX512VNNI, kZmmState},
    {"avx512bf16", 7, 1, eax, bit_AVX512BF16, kZmmState},
});

bool cpu_has(const Feature& feature) {
  std::array<unsigned, 4> out{};
  return __get_cpuid_count(feature.leaf, feature.subleaf, &out[eax], &out[ebx], &out[ecx], &out[edx]) != 0 &&
         (out[feature.where] & feature.mask) != 0;
}

[[gnu::target("xsave")]] uint64_t saved_state() {
  return cpu_has(kSavesState) ? __builtin_ia32_xgetbv(0) : 0;
}

}  // namespace

bool cpu_supports(std::string_view feature) {
  for (const Feature& known : kFeatures) {
    if (known.name == feature)
      return cpu_has(known) && (saved_state() & known.saved_state) == known.saved_state;
  }
  return false;
}

}  // namespace gradplan

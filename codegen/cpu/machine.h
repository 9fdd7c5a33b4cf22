#pragma once

#include <cstdint>

namespace gradplan::codegen::cpu {

constexpr int64_t kCacheLineBytes = 64;

/// What schedules need to know of a CPU arch. Cache sizes are the smallest among the CPUs that run it.
struct Machine {
  int64_t vector_bytes = 32;
  int64_t vector_registers = 16;
  int64_t l1_bytes = 32 << 10;
  int64_t l2_bytes = 512 << 10;
};

}  // namespace gradplan::codegen::cpu

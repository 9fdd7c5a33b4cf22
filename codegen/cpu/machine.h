#pragma once

#include <cstdint>

#include "passes/target_traits.h"

namespace gradplan::codegen::cpu {

constexpr int64_t kCacheLineBytes = 64;

inline constexpr passes::TargetTraits kTraits{.min_tiles = 32,
                                              .small_work = 1 << 15,
                                              .max_serial_terms = 1 << 14,
                                              .max_serial_sort = INT64_MAX,
                                              .max_tile_bytes = 384 << 10,
                                              .contiguous_elements = 32,
                                              .elements_per_test = 8,
                                              .byte_time = 10,
                                              .launch_time = 3e5,
                                              .cache_bytes = 8 << 20,
                                              .min_winograd_gain = 1.15,
                                              .min_placed_parts = 6,
                                              .keeps_f32_products = true};

/// What schedules need to know of a CPU arch. Cache sizes are the smallest among the CPUs that run it.
struct Machine {
  int64_t vector_bytes = 32;
  int64_t vector_registers = 16;
  int64_t l1_bytes = 32 << 10;
  int64_t l2_bytes = 512 << 10;
  int64_t threads = 1;  ///< The most that will run the plan. Only tiles that no sum depends on may follow it.
  passes::TargetTraits traits = kTraits;
};

}  // namespace gradplan::codegen::cpu

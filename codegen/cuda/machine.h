#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include "passes/target_traits.h"
#include "support/precision.h"
#include "support/tensor_type.h"

namespace gradplan::codegen::cuda {

constexpr int64_t kWarpThreads = 32;
/// The widest access of one thread. Every buffer starts at a multiple of it.
constexpr int64_t kVectorBytes = 16;
/// Shared memory serves one word from each bank at a time.
constexpr int64_t kBanks = 32;
constexpr int64_t kBankBytes = 4;
/// What every GPU from sm_80 on lets a block have.
constexpr int64_t kMaxSharedBytes = 99 << 10;
/// A kernel's parameters may take 4096 bytes, and each is a pointer.
constexpr int64_t kMaxParameters = 512;

inline constexpr passes::TargetTraits kTraits{.min_tiles = 256,
                                              .small_work = 1 << 14,
                                              .max_serial_terms = 1 << 16,
                                              .max_serial_sort = 256,
                                              .max_tile_bytes = 32 << 10,
                                              .contiguous_elements = 32,
                                              .vector_elements = 4,
                                              .minor_stage_share = 64,
                                              .elements_per_test = 1.0 / 64,
                                              .byte_time = 15,
                                              .launch_time = 6e8,
                                              .cache_bytes = 16 << 20,
                                              .link_slowdown = 10,
                                              .exposed_share = 0.125,
                                              .min_skipped_elements = 1 << 14,
                                              // Every byte that is moved twice shows in a step's time.
                                              .effort_without_budget = {.recompute_share = 0},
                                              .has_host_memory = true,
                                              .has_narrow_products = true,
                                              .has_attention_kernels = true,
                                              .reads_operands_unpacked = true,
                                              .is_bound_by_memory = true,
                                              .has_concurrent_kernels = true,
                                              .reduces_in_two_launches = true};

/// The rows, columns and terms of a block's tiles in a product.
using ProductShape = std::array<int64_t, 3>;

/// What schedules assume of the GPU: round figures between an A100's and an H100's, since one plan runs on
/// both. Times are in cycles.
struct Machine {
  Precisions precision;
  int64_t multiprocessors = 128;
  double launch_time = 3500;
  double latency = 600;                       ///< Of global memory.
  double bytes_per_cycle = 24;                ///< Between one multiprocessor and L2, while all are busy.
  int64_t min_sorted_terms = 4096;            ///< A scatter with lines this long sorts their terms first.
  double min_tuned_time = 20'000;             ///< A contraction that takes this long gets other ways to run.
  bool tries_every_way = false;               ///< Even those that seem to have no chance.
  std::optional<ProductShape> product_shape;  ///< If set, the only one to use.
  int64_t window_axes = -1;          ///< If not negative, a window has this many slides wherever it can.
  int64_t shared_bytes = 164 << 10;  ///< Of a multiprocessor, for all of its blocks.
  passes::TargetTraits traits = kTraits;

  /// How a product of operands of this type is done.
  Precision precision_of(DType operands, bool is_convolution) const {
    if (is_narrow(operands)) return operands == DType::bf16 ? Precision::bf16 : Precision::f16;
    const bool may_round = operands == DType::f32 && precision.of(is_convolution) != Precision::f32;
    return may_round ? Precision::tf32 : Precision::f32;
  }

  /// For one multiprocessor.
  double products_per_cycle(DType operands, bool is_convolution) const {
    if (is_narrow(operands)) return 1024;
    if (precision_of(operands, is_convolution) == Precision::tf32) return 512;
    return operands == DType::f32 ? 100 : 32;
  }
};

/// The least power of two that is at least `count`.
inline int64_t power_of_two_for(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
}

}  // namespace gradplan::codegen::cuda

#pragma once

#include <cstdint>

namespace gradplan::passes {

/// What target-neutral decisions need to know of a target. None of it depends on the machine at hand or on
/// the number of threads, so neither do results.
struct TargetTraits {
  int64_t min_tiles = 0;            ///< A large kernel should have at least this many independent tiles.
  int64_t small_work = 0;           ///< A kernel with fewer operations than this need not be parallel.
  int64_t max_serial_terms = 0;     ///< The longest reduction that one tile does alone.
  int64_t max_serial_sort = 0;      ///< The most elements that one thread puts in order alone.
  int64_t max_tile_bytes = 0;       ///< The most memory that the stages of a tile pass to each other.
  int64_t contiguous_elements = 0;  ///< How much of a tensor's innermost axis a tile should hold.
  double elements_per_test = 0;  ///< The work of a scatter that pays for one more tile testing a destination.
  double byte_time = 0;    ///< How many flops a large product does while one byte moves to or from memory.
  double launch_time = 0;  ///< And how many while a kernel starts, and its last tiles end.
  double cache_bytes = 0;  ///< A value up to this size is still in cache when the next kernel reads it.
  bool gains_from_winograd = false;
  int64_t vector_elements = 1;  ///< A tile starts at a multiple of this, so that its accesses can be wide.
  /// Its products read tiles straight from their operands, which may be narrow, and it has attention kernels.
  bool has_tensor_cores = false;
  /// A launch costs so much that a reduction takes two at most, and small kernels share one.
  bool shuns_launches = false;
};

inline constexpr TargetTraits kCpuTraits{.min_tiles = 16,
                                         .small_work = 1 << 15,
                                         .max_serial_terms = 1 << 14,
                                         .max_serial_sort = INT64_MAX,
                                         .max_tile_bytes = 384 << 10,
                                         .contiguous_elements = 32,
                                         .elements_per_test = 8,
                                         .byte_time = 10,
                                         .launch_time = 3e5,
                                         .cache_bytes = 8 << 20,
                                         .gains_from_winograd = true};

inline constexpr TargetTraits kCudaTraits{.min_tiles = 256,
                                          .small_work = 1 << 14,
                                          .max_serial_terms = 1 << 16,
                                          .max_serial_sort = 256,
                                          .max_tile_bytes = 32 << 10,
                                          .contiguous_elements = 32,
                                          .elements_per_test = 1.0 / 64,
                                          .byte_time = 15,
                                          .launch_time = 6e8,
                                          .cache_bytes = 16 << 20,
                                          .vector_elements = 4,
                                          .has_tensor_cores = true,
                                          .shuns_launches = true};

}  // namespace gradplan::passes

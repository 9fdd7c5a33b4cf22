#pragma once

#include <cmath>
#include <cstdint>

namespace gradplan::passes {

/// How much time the passes may spend to save memory. The default spends next to none.
struct MemoryEffort {
  double chunk_overhead = 0.03;  ///< The most that a loop over chunks may add to the time of what it holds.
  /// A later loop computes a value again, instead of reading it, if that takes fewer flops for each byte.
  double recompute_price = 12;
  double recompute_share = 0.02;         ///< The most that other recomputation may add to the time of a step.
  int64_t min_bytes = int64_t{2} << 20;  ///< Nothing smaller is worth any time.
  bool nests_scans = false;
  bool allows_winograd = true;  ///< Its transformed images are larger than the images.
  /// Recomputation will take most of the peak away, so lesser values are worth a loop, and images go in
  /// bands.
  bool cuts_finely = false;
  int64_t parked_bytes = 0;  ///< The most that values may take in host memory, to wait for a later use.
};

/// What target-neutral decisions need to know of a target. None of it depends on the machine at hand or on
/// the number of threads, so neither do results.
struct TargetTraits {
  // Tiles.
  int64_t min_tiles = 0;            ///< A large kernel should have at least this many independent tiles.
  int64_t small_work = 0;           ///< A kernel with fewer operations than this need not be parallel.
  int64_t max_serial_terms = 0;     ///< The longest reduction that one tile does alone.
  int64_t max_serial_sort = 0;      ///< The most elements that one thread puts in order alone.
  int64_t max_tile_bytes = 0;       ///< The most memory that the stages of a tile pass to each other.
  int64_t contiguous_elements = 0;  ///< How much of a tensor's innermost axis a tile should hold.
  int64_t vector_elements = 1;  ///< A tile starts at a multiple of this, so that its accesses can be wide.
  /// A stage with less than one in this many parts of its kernel's work has no say in the tiles. With no
  /// cache to gather its scattered accesses, even a small stage can take most of the time.
  int64_t minor_stage_share = 4;

  // Costs. Time is counted in the flops that a large product would do meanwhile.
  double elements_per_test = 0;  ///< The work of a scatter that pays for one more tile testing a destination.
  double byte_time = 0;          ///< To move one byte to or from memory.
  double launch_time = 0;        ///< For a kernel to start, and its last tiles to end.
  double cache_bytes = 0;        ///< A value up to this size is still in cache when the next kernel reads it.
  double link_slowdown = 20;     ///< How much longer a byte takes to another replica than to memory.
  double host_slowdown = 64;     ///< The same for host memory.
  double exposed_share = 1;      ///< The part of such a transfer's time that no other work hides.
  double min_winograd_gain = HUGE_VAL;  ///< Winograd's method is used where it is this many times faster.
  int64_t min_winograd_channels = 8;
  int64_t min_band_rows = 64;  ///< A shorter band of causal attention reuses its keys too little.
  /// A smaller result of a product stays in cache, so storing it narrow would save nothing.
  int64_t min_narrowed_bytes = int64_t{1} << 20;
  /// From this size on, a tensor's guarded load is cheaper to skip than to do and discard.
  int64_t min_skipped_elements = INT64_MAX;
  int64_t min_table_rows = 4096;  ///< A shorter table is updated whole sooner than its rows are picked out.
  /// Each element of a fused concatenation tests every part. With this many, each part is stored in its
  /// place.
  int64_t min_placed_parts = INT64_MAX;
  MemoryEffort effort_without_budget;

  // Abilities.
  bool has_host_memory = false;        ///< The host's memory is apart from its own.
  bool has_narrow_products = false;    ///< Its products take 16-bit operands from memory.
  bool keeps_f32_products = false;     ///< Whatever the precision allows.
  bool has_attention_kernels = false;  ///< It computes attention without storing the scores.
  /// Its products read their operands with no packing, so the operands' own layouts decide their speed.
  bool reads_operands_unpacked = false;
  bool is_bound_by_memory = false;  ///< In a map, a few more operations cost nothing beside one more load.
  bool has_concurrent_kernels = false;  ///< Independent kernels may run side by side.
  /// Any kernel's tiles can each take a part of a reduction, which a second launch finishes. So no pass
  /// splits one.
  bool reduces_in_two_launches = false;
};

}  // namespace gradplan::passes

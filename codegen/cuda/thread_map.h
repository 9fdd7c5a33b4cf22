#pragma once

#include "codegen/cuda/alignment.h"
#include "codegen/kernel/loops.h"

namespace gradplan::codegen::cuda {

/// A load or a store of a stage.
struct Traffic {
  BufferId buffer = 0;
  Index address;
  const Expr* load = nullptr;  ///< Null for a store.
  size_t store = 0;
  double bytes = 0;       ///< Over the whole stage, each counted once.
  bool is_large = false;  ///< Beside the stage's other accesses.
};
/// The stores, then the loads.
std::vector<Traffic> traffic_of(Program& program, const Stage& stage);

/// The access whose order in memory neighbouring threads should follow: the largest one along the axis that
/// is contiguous for the most bytes.
const Traffic& leading_access(const Stage& stage, const std::vector<Traffic>& traffic);

/// How the threads of a block divide the points of a map, a reduction or a scatter with runs.
struct ThreadMap {
  /// From the outermost. The one along the vector's axis counts vectors.
  std::vector<Loop> parallel;
  std::vector<Loop> reduced;
  Vector vector;
  int64_t tail = 0;  ///< The positions along its axis after the last whole vector. They are taken one by one.
  bool reduces_vector = false;  ///< The lanes are terms of one result, and not results of their own.
  int64_t team = 1;             ///< The threads that share each result's terms: a power of two.
  int64_t member_stride = 1;    ///< Between the numbers of a team's threads.
};
/// For a tile that covers `extents`, and a power of two of `threads`.
ThreadMap map_threads(Program& program, const Kernel& kernel, const Stage& stage, const ir::Ints& extents,
                      int64_t threads);

/// Whether a warp, rather than a thread, takes each line of a scatter or a sort.
bool takes_a_warp(const Stage& stage);

/// The shared memory, after the kernel's scratch, through which warps combine their partial results.
int64_t exchange_bytes(const Kernel& kernel, int64_t threads);

int64_t points_in(const std::vector<Loop>& loops);

}  // namespace gradplan::codegen::cuda

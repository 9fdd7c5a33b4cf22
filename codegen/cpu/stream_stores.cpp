#include "codegen/cpu/stream_stores.h"

#include <algorithm>

namespace gradplan::codegen::cpu {
namespace {

// The hardware reads ahead for only so many places at once, and each store to a further one waits for its
// line.
constexpr int64_t kFollowedPlaces = 15;
constexpr int64_t kL2sOfPlanes = 4;

/// Whether each full vector along the contiguous axis starts a cache line.
bool fills_lines(Program& program, const Kernel& kernel, const Stage& stage, const Store& store) {
  const int64_t line = kCacheLineBytes / byte_size(program.buffers[store.buffer].type.dtype);
  const Index address = program.address(store.buffer, store.indices);
  const auto keeps_lines = [&](const Index::Term& term) {
    if (term.coefficient % line == 0) return true;
    if (term.coefficient != 1 || term.atom->kind != Expr::Kind::axis) return false;
    const int64_t grid_axis = stage.axes[term.atom->number].grid_axis;
    return grid_axis == kNone || kernel.grid[grid_axis].step % line == 0 ||
           kernel.grid[grid_axis].step == kernel.grid[grid_axis].extent;
  };
  return address.constant % line == 0 && std::ranges::all_of(address.terms, keeps_lines);
}

}  // namespace

void stream_stores(Program& program, const Machine& machine) {
  for (Kernel& kernel : program.kernels) {
    for (Stage& stage : kernel.stages) {
      for (Store& store : stage.stores) {
        const Buffer& buffer = program.buffers[store.buffer];
        if (!stage.is<LoopNest>() || store.combine != nullptr || buffer.is_scratch || buffer.is_exchanged ||
            buffer.space != plan::Space::arena || buffer.bytes() < kL2sOfPlanes * machine.l2_bytes)
          continue;
        const auto is_read_by = [&](const Stage& other) {
          return std::ranges::count(other.closure().loads, store.buffer, &Expr::number) > 0;
        };
        // With narrower vectors, the readers of planes that fit in cache lose more than their writer gains.
        const bool has_many_places =
            machine.vector_bytes >= kCacheLineBytes &&
            std::ranges::count(stage.stores, store.buffer, &Store::buffer) > kFollowedPlaces;
        store.is_streamed =
            (static_cast<double>(buffer.bytes()) > machine.traits.cache_bytes || has_many_places) &&
            fills_lines(program, kernel, stage, store) && std::ranges::none_of(kernel.stages, is_read_by);
      }
    }
  }
}

}  // namespace gradplan::codegen::cpu

#include "codegen/kernel/merge_stages.h"

#include <algorithm>

#include "codegen/kernel/tiling.h"
#include "ir/ops.h"

namespace gradplan::codegen {
namespace {

// Bounds the registers that a loop body needs, and the time to compile it.
constexpr size_t kMaxStores = 8;
constexpr size_t kMaxExprs = 1500;

struct Conflict {
  const Stage* earlier_stage;
  Access earlier;
  Access later;
};

/// The pairs of accesses to one buffer, of which at least one writes.
std::vector<Conflict> conflicts(std::span<const Stage> earlier_stages, const Stage& later_stage) {
  std::vector<Conflict> found;
  const std::vector<Access> later_accesses = accesses(later_stage);
  for (const Stage& stage : earlier_stages) {
    for (const Access& earlier : accesses(stage)) {
      for (const Access& later : later_accesses) {
        if (earlier.buffer == later.buffer && (earlier.writes || later.writes))
          found.push_back({&stage, earlier, later});
      }
    }
  }
  return found;
}

/// Whether no tile meets another's data if the later stage's `axis` follows `grid_axis`.
bool stays_in_tile(const std::vector<Conflict>& pairs, int64_t grid_axis, int64_t axis) {
  return std::ranges::all_of(pairs, [&](const Conflict& pair) {
    const auto digit = leading_digit(*pair.earlier.indices, pair.earlier_stage->axis_on(grid_axis));
    return digit && digit == leading_digit(*pair.later.indices, axis);
  });
}

void keep_grid_axes(Kernel& kernel, const std::vector<bool>& keep) {
  ir::Ints renumbered;
  std::vector<GridAxis> grid;
  for (size_t i = 0; i < keep.size(); ++i) {
    renumbered.push_back(keep[i] ? std::ssize(grid) : kNone);
    if (keep[i]) grid.push_back(kernel.grid[i]);
  }
  kernel.grid = std::move(grid);
  for (Stage& stage : kernel.stages) {
    for (Axis& axis : stage.axes) {
      if (axis.grid_axis != kNone) axis.grid_axis = renumbered[axis.grid_axis];
    }
  }
}

/// For each axis of the guest, the host's axis that plays its part in an access that both make.
std::optional<ir::Ints> match_axes(const Stage& host, const Indices& host_at, const Stage& guest,
                                   const Indices& guest_at) {
  ir::Ints matches(guest.axes.size(), kNone);
  for (size_t dimension = 0; dimension < guest_at.size(); ++dimension) {
    for (const Index::Term& own : guest_at[dimension].terms) {
      for (const Index::Term& other : host_at[dimension].terms) {
        const bool both_axes = own.atom->kind == Expr::Kind::axis && other.atom->kind == Expr::Kind::axis;
        if (both_axes && own.coefficient == other.coefficient &&
            own.atom->range.high == other.atom->range.high) {
          matches[own.atom->number] = other.atom->number;
        }
      }
    }
  }
  for (int64_t axis = 0; axis < std::ssize(host.axes); ++axis) {
    if (std::ranges::count(matches, axis) != 1) return std::nullopt;
  }
  return matches;
}

/// The guest rewritten on the host's axes, if they have the same points and reduce alike.
std::optional<Stage> on_axes_of(Program& program, const Stage& host, const Stage& guest) {
  if (host.is<Contraction, Attention, Scatter, Sort>() || guest.is<Scatter, Sort>() ||
      host.axes.size() != guest.axes.size() || host.points() != guest.points())
    return std::nullopt;
  std::optional<ir::Ints> matches;
  const std::vector<Access> host_accesses = accesses(host);
  const std::vector<Access> guest_accesses = accesses(guest);
  // What the host writes comes last and decides first, since it must match exactly.
  for (auto theirs = host_accesses.rbegin(); theirs != host_accesses.rend() && !matches; ++theirs) {
    for (const Access& own : guest_accesses) {
      if (!matches && own.buffer == theirs->buffer)
        matches = match_axes(host, *theirs->indices, guest, *own.indices);
    }
  }
  if (!matches) return std::nullopt;

  const bool both_reduce =
      std::ranges::any_of(host.axes, &Axis::reduced) && std::ranges::any_of(guest.axes, &Axis::reduced);
  if (both_reduce && host.is_partial != guest.is_partial) return std::nullopt;
  Stage moved = guest;
  moved.is_partial |= host.is_partial;
  moved.axes = host.axes;
  Substitution substitution(program.pool);
  for (size_t i = 0; i < guest.axes.size(); ++i) {
    Axis& axis = moved.axes[(*matches)[i]];
    if (both_reduce && axis.reduced != guest.axes[i].reduced) return std::nullopt;
    axis.reduced |= guest.axes[i].reduced;
    substitution.axes.push_back(program.pool.axis((*matches)[i], axis.extent));
  }
  moved.substitute(substitution);
  return moved;
}

/// One stage that does both, or nothing if they depend on each other across points.
std::optional<Stage> combine(Program& program, const Stage& host, Stage guest) {
  const auto host_store = [&](BufferId buffer) {
    return std::ranges::find(host.stores, buffer, &Store::buffer);
  };
  for (const Conflict& pair : conflicts({&host, 1}, guest)) {
    if (*pair.earlier.indices != *pair.later.indices) return std::nullopt;
    const Stage& writer = pair.earlier.writes ? host : guest;
    if (std::ranges::find(writer.stores, pair.earlier.buffer, &Store::buffer)->combine != nullptr)
      return std::nullopt;
  }
  Substitution forward(program.pool);
  forward.on_load = [&](const Expr* load) {
    const auto store = host_store(load->number);
    if (store == host.stores.end()) return load;
    if (load->guard() == nullptr) return store->value;
    return program.pool.apply(ir::kSelect, load->dtype,
                              {load->guard(), store->value, program.pool.zero(load->dtype)});
  };
  guest.substitute(forward);
  guest.recomputed_flops += host.recomputed_flops;
  guest.stores.insert(guest.stores.begin(), host.stores.begin(), host.stores.end());
  if (guest.stores.size() > kMaxStores || guest.exprs().size() > kMaxExprs) return std::nullopt;
  return guest;
}

}  // namespace

Kernel append_stage(const Kernel& kernel, const Stage& stage) {
  const std::vector<Conflict> pairs = conflicts(kernel.stages, stage);
  Kernel merged = kernel;
  Stage& added = merged.stages.emplace_back(stage);
  std::vector<bool> keep(kernel.grid.size());
  for (int64_t grid_axis = 0; grid_axis < std::ssize(keep); ++grid_axis) {
    for (int64_t i = 0; i < std::ssize(added.axes) && !keep[grid_axis]; ++i) {
      Axis& axis = added.axes[i];
      keep[grid_axis] = (!axis.reduced || added.is_partial) && axis.grid_axis == kNone &&
                        axis.extent == kernel.grid[grid_axis].extent && stays_in_tile(pairs, grid_axis, i);
      if (keep[grid_axis]) axis.grid_axis = grid_axis;
    }
  }
  keep_grid_axes(merged, keep);
  return merged;
}

std::optional<Kernel> share_loops(Program& program, const Kernel& kernel, const Stage& stage) {
  const std::span<const Stage> stages = kernel.stages;
  for (size_t host = stages.size(); host-- > 0;) {
    const std::optional<Stage> guest = on_axes_of(program, stages[host], stage);
    if (std::optional<Stage> both = guest ? combine(program, stages[host], *guest) : std::nullopt) {
      const std::vector<Conflict> pairs = conflicts(stages.first(host), *guest);
      std::vector<bool> keep;
      for (int64_t grid_axis = 0; grid_axis < std::ssize(kernel.grid); ++grid_axis) {
        const int64_t axis = both->axis_on(grid_axis);
        keep.push_back((!both->axes[axis].reduced || both->is_partial) &&
                       stays_in_tile(pairs, grid_axis, axis));
      }
      Kernel merged = kernel;
      merged.stages[host] = std::move(*both);
      keep_grid_axes(merged, keep);
      return merged;
    }
    // It cannot move ahead of a stage that it depends on.
    if (!conflicts(stages.subspan(host, 1), stage).empty()) break;
  }
  return std::nullopt;
}

}  // namespace gradplan::codegen

#include "codegen/kernel/tiling.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include "codegen/kernel/loops.h"
#include "codegen/kernel/partial_results.h"
#include "codegen/kernel/scatter_sort.h"
#include "ir/axes.h"

namespace gradplan::codegen {
namespace {

// Rows this long are a tile's worth each, aligned or not.
constexpr int64_t kLongRow = 256;
// With fewer terms for each partial result, those would be much of a kernel's traffic.
constexpr int64_t kMinPartialTerms = 16;
// A tile of partial results is this many granules wide before its terms are cut.
constexpr int64_t kPartialGranules = 4;

int64_t distance_along(const Index& address, int64_t axis) {
  return std::abs(stride_along(address, axis).value_or(1));
}

/// The points of the axes along which an address moves.
int64_t points_moved(const Stage& stage, const Index& address) {
  int64_t points = 1;
  for (int64_t axis = 0; axis < std::ssize(stage.axes); ++axis) {
    if (depends_on_axis(address, axis)) points = saturating_product(points, stage.axes[axis].extent);
  }
  return points;
}

/// The part of a buffer that a store covers within one tile.
Shape tile_shape(const Program& program, const Stage& stage, const Store& store, const ir::Ints& tile) {
  Shape shape = program.buffers[store.buffer].type.shape;
  for (int64_t grid_axis = 0; grid_axis < std::ssize(tile); ++grid_axis) {
    if (const auto digit = leading_digit(store.indices, stage.axis_on(grid_axis))) {
      shape[digit->dimension] = digit->scale * tile[grid_axis];
    }
  }
  return shape;
}

/// Calls `visit` with each store that a later stage of the kernel reads.
void for_each_passed_store(const Kernel& kernel,
                           const std::function<void(const Stage&, const Store&)>& visit) {
  std::set<BufferId> read_later;
  for (const Stage& stage : std::views::reverse(kernel.stages)) {
    for (const Store& store : stage.stores) {
      if (read_later.erase(store.buffer) > 0) visit(stage, store);
    }
    for (const Access& access : accesses(stage)) {
      if (!access.writes) read_later.insert(access.buffer);
    }
  }
}

/// Whether tiles that are neighbours along the grid axis share results.
bool parts_terms(const Kernel& kernel, int64_t grid_axis) {
  return std::ranges::any_of(kernel.stages, [&](const Stage& stage) {
    return stage.is_partial && stage.axes[stage.axis_on(grid_axis)].reduced;
  });
}

void hold_enough_terms(const Kernel& kernel, const Stage& partial, ir::Ints& granules) {
  for (int64_t i = std::ssize(granules) - 1; i >= 0; --i) {
    if (!partial.axes[partial.axis_on(i)].reduced) continue;
    granules[i] = std::min(granules[i] * ceil_div(kMinPartialTerms, terms_in_tile(partial, granules)),
                           kernel.grid[i].extent);
  }
}

}  // namespace

std::optional<Digit> leading_digit(const Indices& indices, int64_t axis) {
  for (int64_t dimension = 0; dimension < std::ssize(indices); ++dimension) {
    for (const auto& [atom, scale] : indices[dimension].terms) {
      if (atom->kind != Expr::Kind::axis || atom->number != axis) continue;
      if ((indices[dimension] - Index::of(atom) * scale).range().within(scale))
        return Digit{dimension, scale};
    }
  }
  return std::nullopt;
}

Kernel kernel_of(Program& program, Stage stage) {
  Index address = program.address(stage.stores[0].buffer, stage.stores[0].indices);
  for (const Expr* load : stage.closure().loads) {
    if (stage.is_partial && points_moved(stage, program.address(load)) > points_moved(stage, address))
      address = program.address(load);
  }
  ir::Ints axes = ir::axis_range(0, std::ssize(stage.axes));
  std::erase_if(axes, [&](int64_t axis) { return stage.axes[axis].reduced && !stage.is_partial; });
  std::ranges::stable_sort(axes, std::greater<>(),
                           [&](int64_t axis) { return distance_along(address, axis); });
  Kernel kernel;
  for (const int64_t axis : axes) {
    const int64_t extent = stage.axes[axis].extent;
    stage.axes[axis].grid_axis = std::ssize(kernel.grid);
    kernel.grid.push_back({extent, extent, extent});
  }
  kernel.stages.push_back(std::move(stage));
  return kernel;
}

ir::Ints tile_granules(Program& program, const Kernel& kernel, const passes::TargetTraits& traits) {
  ir::Ints granules(kernel.grid.size(), 1);
  if (const Stage& first = kernel.stages[0]; !first.block_shape.empty()) {
    for (int64_t i = 0; i < std::ssize(granules); ++i)
      granules[i] = std::min(first.block_shape[first.axis_on(i)], kernel.grid[i].extent);
    return granules;
  }
  const int64_t main_work = work(main_stage(kernel));
  const int64_t minor_share = traits.minor_stage_share;
  for (const Stage& stage : kernel.stages) {
    const int64_t points = stage.points();
    if (!stage.is<Contraction>() && work(stage) < ceil_div(main_work, minor_share)) continue;
    for (const Access& access : accesses(stage)) {
      // Only accesses with much of the traffic count. A gather may have that even from a small tensor.
      const Index address = program.address(access.buffer, *access.indices);
      const bool large =
          std::max(program.buffers[access.buffer].type.elements(), points_moved(stage, address)) >=
          ceil_div(points, std::min<int64_t>(minor_share / 2, 8));
      if (stage.is<Contraction>() ? !access.writes : !large) continue;
      for (int64_t grid_axis = 0; grid_axis < std::ssize(granules); ++grid_axis) {
        const int64_t stride = distance_along(address, stage.axis_on(grid_axis));
        if (stride == 0) continue;
        const int64_t aligned =
            stride > kLongRow ? 1 : traits.vector_elements / std::gcd(traits.vector_elements, stride);
        const int64_t granule = std::min(round_up(ceil_div(traits.contiguous_elements, stride), aligned),
                                         kernel.grid[grid_axis].extent);
        granules[grid_axis] = std::max(granules[grid_axis], granule);
      }
    }
  }
  for (const Stage& stage : kernel.stages) {
    if (stage.is_partial) hold_enough_terms(kernel, stage, granules);
  }
  if (const Stage& first = kernel.stages[0]; first.is<Scatter>()) {
    if (const int64_t line = first.axes[first.line()->line_axis].grid_axis; line != kNone)
      granules[line] = std::max(granules[line], line_granule(first, traits));
  }
  if (const RegisterTile* registers = kernel.stages[0].register_tile()) {
    const auto hold_whole = [&](int64_t axis, int64_t block) {
      const int64_t grid_axis = axis != kNone ? kernel.stages[0].axes[axis].grid_axis : kNone;
      if (grid_axis != kNone) granules[grid_axis] = round_up(granules[grid_axis], block);
    };
    hold_whole(registers->vector_axis, registers->panel());
    hold_whole(registers->inner.axis, registers->inner.count);
    hold_whole(registers->outer.axis, registers->outer.count);
  }
  return granules;
}

int64_t passed_bytes(const Program& program, const Kernel& kernel, const ir::Ints& tile) {
  int64_t bytes = 0;
  for_each_passed_store(kernel, [&](const Stage& stage, const Store& store) {
    bytes += element_count(tile_shape(program, stage, store, tile)) *
             byte_size(program.buffers[store.buffer].type.dtype);
  });
  return bytes;
}

void choose_tiles(Program& program, Kernel& kernel, int64_t tiles, const passes::TargetTraits& traits) {
  const ir::Ints granules = tile_granules(program, kernel, traits);
  ir::Ints tile;
  for (const GridAxis& axis : kernel.grid) tile.push_back(axis.extent);
  const auto cut = [&](int64_t i, int64_t least) {
    GridAxis& axis = kernel.grid[i];
    while (tile[i] > least &&
           (kernel.tiles() < tiles || passed_bytes(program, kernel, tile) > traits.max_tile_bytes)) {
      axis.tile = axis.step = tile[i] = round_up(ceil_div(tile[i], 2), granules[i]);
    }
  };
  const ir::Ints axes = ir::axis_range(0, std::ssize(tile));
  if (std::ranges::any_of(kernel.stages, &Stage::is_partial)) {
    for (const int64_t i : axes) {
      if (!parts_terms(kernel, i)) cut(i, granules[i] > 1 ? kPartialGranules * granules[i] : 1);
    }
  }
  for (const int64_t i : axes) cut(i, granules[i]);
}

std::vector<bool> find_private_buffers(const Program& program) {
  std::vector<int64_t> users(program.buffers.size());
  for (const Kernel& kernel : program.kernels) {
    for (const plan::Argument& argument : arguments(program, kernel)) ++users[argument.buffer];
  }
  std::vector<bool> is_private(users.size());
  for (size_t i = 0; i < users.size(); ++i)
    is_private[i] = users[i] == 1 && program.buffers[i].space == plan::Space::arena;
  return is_private;
}

void move_to_scratch(Program& program, Kernel& kernel, const std::vector<bool>& is_private,
                     int64_t max_bytes) {
  ir::Ints tile;
  for (const GridAxis& axis : kernel.grid) tile.push_back(axis.tile);
  std::map<BufferId, Indices> corners;
  for_each_passed_store(kernel, [&](const Stage& stage, const Store& store) {
    if (store.buffer >= std::ssize(is_private) || !is_private[store.buffer]) return;
    Buffer& buffer = program.buffers[store.buffer];
    const TensorType type{buffer.type.dtype, tile_shape(program, stage, store, tile)};
    if (type.bytes() > max_bytes) return;
    max_bytes -= type.bytes();
    Indices& corner = corners[store.buffer] = Indices(type.rank());
    for (int64_t grid_axis = 0; grid_axis < std::ssize(tile); ++grid_axis) {
      if (const auto digit = leading_digit(store.indices, stage.axis_on(grid_axis))) {
        corner[digit->dimension] = program.origin(kernel, grid_axis) * digit->scale;
      }
    }
    buffer.strides = strides_in_layout(type.shape, buffer.layout());
    buffer.type = type;
    buffer.is_scratch = true;
  });

  if (corners.empty()) return;
  const auto relative = [&](BufferId buffer, Indices indices) {
    if (!corners.contains(buffer)) return indices;
    for (size_t i = 0; i < indices.size(); ++i) indices[i] = indices[i] - corners[buffer][i];
    return indices;
  };
  for (Stage& stage : kernel.stages) {
    Substitution substitution(program.pool);
    substitution.on_load = [&](const Expr* load) {
      return program.load(load->number, relative(load->number, load->indices), load->guard());
    };
    stage.substitute(substitution);
    for (Store& store : stage.stores) store.indices = relative(store.buffer, store.indices);
  }
}

}  // namespace gradplan::codegen

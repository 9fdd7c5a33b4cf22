#include "codegen/kernel/kernel.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "codegen/kernel/attention_stage.h"
#include "codegen/kernel/scatter_sort.h"
#include "ir/axes.h"
#include "ir/ops.h"

namespace gradplan::codegen {
namespace {

constexpr int64_t kScratchAlignment = 64;

/// Visits the expressions that a stage has besides those of its stores.
void for_each_operand(auto& stage, const auto& visit) {
  if (auto* attention = stage.template as<Attention>()) {
    for (auto& operand : attention->operands) {
      if (operand != nullptr) visit(operand);
    }
  } else if (auto* scatter = stage.template as<Scatter>()) {
    visit(scatter->initial);
    visit(scatter->destination);
    if (scatter->run_length != nullptr) visit(scatter->run_length);
  }
}

}  // namespace

int64_t Buffer::bytes() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) last += (type.shape[axis] - 1) * strides[axis];
  return (last + 1) * byte_size(type.dtype);
}

ir::Ints Buffer::layout() const {
  ir::Ints axes = ir::axis_range(0, type.rank());
  std::ranges::stable_sort(axes, std::greater<>(),
                           [&](int64_t axis) { return std::pair(strides[axis], type.shape[axis] == 1); });
  return axes;
}

ir::Ints strides_in_layout(const Shape& shape, const ir::Ints& layout) {
  return ir::pick(row_major_strides(ir::pick(shape, layout)), ir::inverse_permutation(layout));
}

const RegisterTile* Stage::register_tile() const {
  return is<Contraction>() ? std::get_if<RegisterTile>(&as<Contraction>()->tile) : nullptr;
}

const BlockProduct* Stage::block_product() const {
  return is<Contraction>() ? std::get_if<BlockProduct>(&as<Contraction>()->tile) : nullptr;
}

const LineAxes* Stage::line() const {
  return is<Scatter>() ? &as<Scatter>()->line : is<Sort>() ? &as<Sort>()->line : nullptr;
}

int64_t Stage::points() const {
  const LineAxes* own = line();
  int64_t count = own != nullptr ? steps_per_line(*this) : 1;
  for (int64_t i = 0; i < (is<Attention>() ? as<Attention>()->width_axis : std::ssize(axes)); ++i) {
    if (own == nullptr || (i != own->term_axis && i != own->line_axis))
      count = saturating_product(count, axes[i].extent);
  }
  return count;
}

const ExprClosure& Stage::closure() const {
  const auto for_each_root = [&](const auto& visit) {
    for_each_operand(*this, visit);
    for (const Store& store : stores) {
      visit(store.value);
      for (const Index& index : store.indices) {
        for (const Index::Term& term : index.terms) visit(term.atom);
      }
    }
  };
  if (known_closure) {
    const std::vector<const Expr*>& roots = known_closure->roots;
    size_t count = 0;
    bool is_current = true;
    for_each_root([&](const Expr* root) {
      is_current = is_current && count < roots.size() && roots[count] == root;
      ++count;
    });
    if (is_current && count == roots.size()) return *known_closure;
  }
  ExprClosure found;
  ExprList list;
  for_each_root([&](const Expr* root) { list.add(found.roots.emplace_back(root)); });
  found.exprs = std::move(list).exprs();
  std::ranges::copy_if(found.exprs, std::back_inserter(found.loads),
                       [](const Expr* expr) { return expr->kind == Expr::Kind::load; });
  known_closure = std::make_shared<const ExprClosure>(std::move(found));
  return *known_closure;
}

int64_t Stage::axis_on(int64_t grid_axis) const {
  const auto found = std::ranges::find(axes, grid_axis, &Axis::grid_axis);
  return found != axes.end() ? found - axes.begin() : kNone;
}

void Stage::substitute(Substitution& substitution) {
  for_each_operand(*this, [&](const Expr*& operand) { operand = substitution(operand); });
  for (Store& store : stores) {
    store.indices = substitution(store.indices);
    store.value = substitution(store.value);
  }
}

int64_t Kernel::tiles() const {
  int64_t count = parts.empty() ? 1 : 0;
  for (const GridAxis& axis : grid) count *= axis.tiles();
  for (const Kernel& part : parts) count += part.tiles();
  return count;
}

std::optional<LoopMark> Kernel::mark() const {
  return stages.size() == 1 && stages[0].is<LoopMark>() ? std::optional(*stages[0].as<LoopMark>())
                                                        : std::nullopt;
}

std::optional<plan::Collective> Kernel::collective() const {
  const auto* own = stages.front().as<plan::Collective>();
  return own != nullptr ? std::optional(*own) : std::nullopt;
}

BufferId Program::add_buffer(Buffer buffer) {
  buffers.push_back(std::move(buffer));
  return std::ssize(buffers) - 1;
}

BufferId Program::add_temporary(std::string name, const TensorType& type, const Location& origin,
                                const ir::Ints& layout) {
  return add_buffer(
      {.name = std::move(name),
       .type = type,
       .strides = layout.empty() ? row_major_strides(type.shape) : strides_in_layout(type.shape, layout),
       .origin = origin});
}

Index Program::add_axis(Stage& stage, Axis axis) {
  if (axis.extent == 1) return 0;
  stage.axes.push_back(axis);
  return pool.axis(std::ssize(stage.axes) - 1, axis.extent);
}

Index Program::origin(const Kernel& kernel, int64_t grid_axis) {
  const GridAxis& axis = kernel.grid[grid_axis];
  return pool.origin(grid_axis, (axis.extent - 1) / axis.step * axis.step);
}

void split_axis(Program& program, Stage& stage, int64_t split, int64_t inner) {
  const std::vector<Axis> old_axes = std::exchange(stage.axes, {});
  Substitution substitution(program.pool);
  for (int64_t i = 0; i < std::ssize(old_axes); ++i) {
    const int64_t part = i == split ? inner : 1;
    const Index outer = program.add_axis(stage, {old_axes[i].extent / part, old_axes[i].reduced});
    substitution.axes.push_back(outer * part + program.add_axis(stage, {part, old_axes[i].reduced}));
  }
  stage.substitute(substitution);
}

std::vector<Access> accesses(const Stage& stage) {
  const std::vector<const Expr*>& loads = stage.closure().loads;
  std::vector<Access> found;
  found.reserve(loads.size() + stage.stores.size());
  for (const Expr* load : loads) found.push_back({load->number, &load->indices, false});
  for (const Store& store : stage.stores) found.push_back({store.buffer, &store.indices, true});
  return found;
}

std::vector<plan::Argument> arguments(const Program& program, const Kernel& kernel) {
  using enum plan::Access;
  std::vector<plan::Argument> found;
  for (const Stage& stage : kernel.stages) {
    for (const Access& access : accesses(stage)) {
      if (program.buffers[access.buffer].is_scratch) continue;
      // A scatter, a sort and a reduction in the counted loop read back what their earlier steps wrote.
      const bool carries = stage.is<Scatter, Sort>() || &stage < kernel.stages.data() + kernel.looped_stages;
      const plan::Access kind = !access.writes ? read : carries ? read_write : write;
      const auto known = std::ranges::find(found, access.buffer, &plan::Argument::buffer);
      if (known == found.end()) {
        found.push_back({access.buffer, kind});
      } else if (known->access != kind) {
        known->access = read_write;
      }
    }
  }
  return found;
}

std::vector<plan::Argument> launch_arguments(const Program& program, const Kernel& kernel) {
  std::vector<plan::Argument> found = arguments(program, kernel);
  if (!kernel.library) return found;
  for (const plan::Argument& argument : kernel.library->arguments) {
    if (std::ranges::count(found, argument.buffer, &plan::Argument::buffer) == 0) found.push_back(argument);
  }
  return found;
}

ScratchLayout scratch_layout(const Program& program, const Kernel& kernel) {
  ScratchLayout layout;
  for (const Stage& stage : kernel.stages) {
    for (const Store& store : stage.stores) {
      const Buffer& buffer = program.buffers[store.buffer];
      if (!buffer.is_scratch || ir::contains(layout.offsets | std::views::keys, store.buffer)) continue;
      layout.offsets.emplace_back(store.buffer, layout.bytes);
      layout.bytes += round_up(buffer.bytes(), kScratchAlignment);
    }
  }
  return layout;
}

int64_t flops(const Stage& stage) {
  const auto is_arithmetic = [](const Expr* expr) {
    return expr->kind == Expr::Kind::apply && is_float(expr->dtype) && expr->op != &ir::kSelect &&
           expr->op != &ir::kConvert;
  };
  const auto is_float_reduction = [](const Store& store) {
    return store.combine != nullptr && is_float(store.value->dtype);
  };
  const int64_t per_point = stage.is<Attention>()
                                ? 2 * products_per_pair(stage)
                                : std::ranges::count_if(stage.closure().exprs, is_arithmetic) +
                                      std::ranges::count_if(stage.stores, is_float_reduction);
  const int64_t terms = stage.register_tile() != nullptr ? stage.register_tile()->terms : 1;
  return saturating_product(saturating_product(stage.points(), per_point * terms), stage.repeats);
}

int64_t work(const Stage& stage) {
  constexpr int64_t kProductsPerUnit = 16;
  constexpr int64_t kOperationsPerUnit = 8;
  if (stage.is<Attention>()) return flops(stage) / kProductsPerUnit + 1;
  if (stage.is<Contraction>()) {
    // A thin product takes as long to move its tensors as to multiply them.
    int64_t moved = 0;
    for (const Access& access : accesses(stage)) {
      int64_t elements = 1;
      for (const Index& index : *access.indices)
        elements = saturating_product(elements, index.range().high - index.range().low + 1);
      moved += std::min(elements, stage.points());
    }
    return std::min(stage.points() / kProductsPerUnit + moved / 2 + 1, kMaxCount);
  }
  const int64_t operations = std::ranges::count(stage.closure().exprs, Expr::Kind::apply, &Expr::kind);
  return saturating_product(stage.points(), 1 + operations / kOperationsPerUnit);
}

int64_t work(const Kernel& kernel) {
  int64_t total = 0;
  for (const Stage& stage : kernel.stages) total = std::min(total + work(stage), kMaxCount);
  return total;
}

const Stage& main_stage(const Kernel& kernel) {
  return *std::ranges::max_element(kernel.stages, {}, [](const Stage& stage) {
    return std::tuple(stage.is<Contraction, Attention>(), !stage.is<LoopMark>(), work(stage));
  });
}

}  // namespace gradplan::codegen

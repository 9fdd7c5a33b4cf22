#include "codegen/kernel/partial_results.h"

namespace gradplan::codegen {
namespace {

Indices in_row(const Index& row, Indices indices) {
  indices.insert(indices.begin(), row);
  return indices;
}

}  // namespace

Stage as_partial(Program& program, Stage reduction) {
  Store& store = reduction.stores[0];
  const Buffer result = program.buffers[store.buffer];
  TensorType type = result.type;
  type.shape.insert(type.shape.begin(), 1);
  ir::Ints layout{0};
  for (const int64_t axis : result.layout()) layout.push_back(axis + 1);
  store.buffer = program.add_temporary(result.name + ".partial", type, reduction.origin, layout);
  store.indices = in_row(0, store.indices);
  reduction.is_partial = true;
  return reduction;
}

Stage finishing_stage(Program& program, const Stage& reduction, BufferId partials, int64_t rows) {
  Stage finish{.label = "finish", .origin = reduction.origin, .axes = {{rows, true}}};
  Substitution onto_finish(program.pool);
  for (const Axis& axis : reduction.axes)
    onto_finish.axes.push_back(axis.reduced ? Index() : program.add_axis(finish, {axis.extent}));
  const Store& store = reduction.stores[0];
  const Indices at = onto_finish(store.indices);
  program.buffers[partials].type.shape[0] = rows;
  finish.stores = {
      {store.buffer, at, program.load(partials, in_row(program.pool.axis(0, rows), at)), store.combine}};
  return finish;
}

int64_t terms_in_tile(const Stage& stage, const ir::Ints& tile) {
  int64_t terms = 1;
  for (const Axis& axis : stage.axes) {
    if (axis.reduced) terms *= axis.grid_axis != kNone ? tile[axis.grid_axis] : axis.extent;
  }
  return terms;
}

int64_t partial_rows(const Stage& stage, const ir::Ints& tile) {
  int64_t rows = 1;
  for (const Axis& axis : stage.axes) {
    if (axis.reduced && axis.grid_axis != kNone) rows *= ceil_div(axis.extent, tile[axis.grid_axis]);
  }
  return rows;
}

void PartialRows::read_by(Kernel& kernel) const {
  for (Stage& stage : kernel.stages) {
    if (stage.stores.empty()) continue;
    const Expr* term = stage.stores[0].value;
    if (term->kind != Expr::Kind::load || !buffers_.contains(term->number)) continue;
    stage.axes[0].extent = program_.buffers[term->number].type.shape[0];
    Substitution resize(program_.pool);
    for (int64_t axis = 0; axis < std::ssize(stage.axes); ++axis)
      resize.axes.push_back(program_.pool.axis(axis, stage.axes[axis].extent));
    stage.substitute(resize);
  }
}

void PartialRows::written_by(Kernel& kernel) {
  for (Stage& stage : kernel.stages) {
    if (!stage.is_partial) continue;
    Index row;
    for (int64_t i = 0; i < std::ssize(kernel.grid); ++i) {
      const GridAxis& axis = kernel.grid[i];
      if (axis.tiles() > 1 && stage.axes[stage.axis_on(i)].reduced)
        row = row * axis.tiles() + program_.pool.quotient(program_.origin(kernel, i), axis.tile);
    }
    for (Store& store : stage.stores) {
      if (store.combine == nullptr) continue;
      store.indices[0] = row;
      program_.buffers[store.buffer].type.shape[0] = row.range().high + 1;
      buffers_.insert(store.buffer);
    }
  }
}

}  // namespace gradplan::codegen

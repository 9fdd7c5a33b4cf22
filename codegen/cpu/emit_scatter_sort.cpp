#include <llvm/IR/IRBuilder.h>

#include <algorithm>

#include "codegen/cpu/radix_sort.h"
#include "codegen/cpu/stage_emitters.h"
#include "codegen/kernel/scatter_sort.h"
#include "codegen/llvm/scatter_sort_emitter.h"

namespace gradplan::codegen::cpu {
namespace {

using llvm::Value;

class VectorTeam : public Team {
 public:
  VectorTeam(TileContext& context, const Stage& stage, int64_t width)
      : context_(context), stage_(stage), width_(width) {}

  void sift(const Point& point, const Test& test, const Visit& visit) override {
    llvm::IRBuilderBase& builder = context_.builder;
    const int64_t axis = stage_.line()->term_axis;
    for_blocks(context_, {axis, stage_.axes[axis].extent}, width_, [&](Position start, int64_t lanes) {
      Point first = point;
      first[axis] = start;
      PointEmitter emitter(context_, stage_, std::move(first), {axis, lanes, width_});
      Value* passed = test(emitter);
      Value* position = start.counter != nullptr ? start.counter : builder.getInt64(start.offset);
      if (lanes == 1) {
        emit_if(builder, passed, [&] { visit(position); });
        return;
      }
      Value* bits = builder.CreateBitCast(passed, builder.getIntNTy(lanes));
      for_each_bit(builder, builder.CreateZExt(bits, builder.getInt32Ty()), position, visit);
    });
  }

 private:
  TileContext& context_;
  const Stage& stage_;
  int64_t width_;
};

void emit_scatter(TileContext& context, const Stage& stage, const ir::Ints& extents, int64_t width) {
  const auto& [axes, destination, initial, run_length] = std::get<Scatter>(stage.kind);
  // The elements that share a destination and lie together in memory are updated together.
  const Store& store = stage.stores[0];
  const Index address = context.program.address(store.buffer, store.indices);
  const int64_t owned = extents[axes.line_axis];
  const int64_t line = stage.axes[axes.line_axis].extent;
  std::vector<Loop> outer;
  std::vector<Loop> row;
  for (const Loop& loop : stage_loops(context.program, stage, extents_across_lines(stage, extents))) {
    const bool in_row =
        !depends_on_axis(destination, loop.axis) &&
        (line == 1 || stride_along(address, loop.axis) < stride_along(address, axes.line_axis));
    (in_row ? row : outer).push_back(loop);
  }
  const Loop along_vector = row.empty() ? Loop() : row.back();
  if (!row.empty()) row.pop_back();

  Point point(stage.axes.size());
  const auto update = [&](Position start, int64_t lanes) {
    Point first = point;
    if (along_vector.axis != kNone) first[along_vector.axis] = start;
    emit_update(context, stage, first, {along_vector.axis, lanes, width});
  };
  const auto update_row = [&] {
    for_points(context, row, point, [&] { for_blocks(context, along_vector, width, update); });
  };
  // A tile that owns the whole line passes over nothing.
  VectorTeam team(context, stage, owned == line ? 1 : width);
  for_points(context, outer, point,
             [&] { for_each_owned_term(context, stage, team, point, owned, update_row); });
}

}  // namespace

void emit_scatter_or_sort(TileContext& context, const Stage& stage, const ir::Ints& extents,
                          const Machine& machine) {
  const int64_t width = machine.vector_bytes / std::max<int64_t>(byte_size(stage.stores[0].value->dtype), 4);
  if (const std::optional<Stage> start = initial_stage(context.program, stage))
    emit_vectorized(context, *start, stage_loops(context.program, *start, extents_of_results(stage, extents)),
                    machine);
  if (stage.is<Scatter>()) {
    emit_scatter(context, stage, extents, width);
    return;
  }
  Point point(stage.axes.size());
  VectorTeam team(context, stage, mostly_sifts(stage) ? width : 1);
  for_points(context, stage_loops(context.program, stage, extents_across_lines(stage, extents)), point, [&] {
    is_radix_sort(stage) ? emit_radix_sort(context, stage, point) : emit_sort(context, stage, team, point);
  });
}

}  // namespace gradplan::codegen::cpu

#include "codegen/cpu/loops.h"

#include <llvm/IR/IRBuilder.h>

namespace gradplan::codegen::cpu {
namespace {

using llvm::Value;

/// Runs `body` with a counter that pointers know to be the innermost so far.
void with_counter(TileContext& context, Value* counter, int64_t size, const BlockBody& body) {
  context.counters.push_back(counter);
  body({counter}, size);
  context.counters.pop_back();
}

void for_ragged_blocks(TileContext& context, const Loop& loop, int64_t block, const BlockBody& body) {
  llvm::IRBuilderBase& builder = context.builder;
  Value* is_last = is_short_step(context, loop.ragged_grid_axis);
  const int64_t covered = loop.extent / block * block;
  const int64_t last_covered = loop.last_extent / block * block;
  Value* end = builder.CreateSelect(is_last, builder.getInt64(last_covered), builder.getInt64(covered));
  if (covered == block) {
    const auto only_block = [&] { body({}, block); };
    last_covered == block ? only_block() : emit_if(builder, builder.CreateNot(is_last), only_block);
  } else if (covered > block) {
    emit_loop(
        builder, builder.getInt64(0), end, block,
        [&](Value* start) { with_counter(context, start, block, body); }, last_covered == 0);
  }
  const int64_t rest = loop.extent - covered;
  const int64_t last_rest = loop.last_extent - last_covered;
  if (rest == last_rest) {
    if (rest > 0) with_counter(context, end, rest, body);
    return;
  }
  const auto emit_rest = [&](int64_t start, int64_t size) {
    if (size > 0) body({nullptr, start}, size);
  };
  emit_if(builder, is_last, [&] { emit_rest(last_covered, last_rest); }, [&] { emit_rest(covered, rest); });
}

}  // namespace

void for_blocks(TileContext& context, const Loop& loop, int64_t block, const BlockBody& body) {
  if (loop.ragged_grid_axis != kNone) {
    for_ragged_blocks(context, loop, block, body);
    return;
  }
  llvm::IRBuilderBase& builder = context.builder;
  const int64_t covered = loop.extent / block * block;
  if (covered == block) body({}, block);
  if (covered > block) {
    emit_loop(builder, builder.getInt64(0), builder.getInt64(covered), block,
              [&](Value* start) { with_counter(context, start, block, body); });
  }
  if (covered < loop.extent) body({nullptr, covered}, loop.extent - covered);
}

void for_points(TileContext& context, std::span<const Loop> loops, Point& point,
                const std::function<void()>& body) {
  if (loops.empty()) {
    body();
    return;
  }
  for_blocks(context, loops[0], 1, [&](Position position, int64_t) {
    point[loops[0].axis] = position;
    for_points(context, loops.subspan(1), point, body);
  });
  point[loops[0].axis] = {};
}

}  // namespace gradplan::codegen::cpu

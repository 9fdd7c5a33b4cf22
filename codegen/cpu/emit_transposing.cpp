#include <llvm/IR/IRBuilder.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "codegen/cpu/stage_emitters.h"
#include "codegen/llvm/scalar_ops.h"
#include "ir/conditions.h"

namespace gradplan::codegen::cpu {
namespace {

using llvm::Value;

// The body is emitted once for each row of a block.
constexpr int64_t kMaxOperations = 4;
constexpr int64_t kMinExtent = 4;

/// The first or the second half of two vectors' units of `unit` elements, taken in turn, within each group of
/// `group` elements. On groups of 16 bytes that is one `unpck`.
std::vector<int> interleaving(int size, int group, int unit, int half) {
  std::vector<int> mask(size);
  for (int lane = 0; lane < size; ++lane) {
    const int turn = lane % group / unit;
    mask[lane] = turn % 2 * size + lane / group * group + half * group / 2 + turn / 2 * unit + lane % unit;
  }
  return mask;
}

/// The even or the odd groups of one vector, and then those of the other: one `vshuff32x4` or `vperm2f128`.
std::vector<int> alternating(int size, int group, int half) {
  std::vector<int> mask(size);
  for (int lane = 0; lane < size; ++lane) mask[lane] = (lane / group * 2 + half) * group + lane % group;
  return mask;
}

/// The same value, which the back end cannot look into. Its search for better shuffles through a whole
/// transpose finds none, and takes longer than all the rest of a kernel.
Value* fenced(llvm::IRBuilderBase& builder, Value* vector) {
  if (llvm::isa<llvm::Constant>(vector)) return vector;
  auto* type = llvm::cast<llvm::VectorType>(vector->getType());
  auto* floats = llvm::VectorType::get(
      type->getScalarSizeInBits() == 32 ? builder.getFloatTy() : builder.getDoubleTy(), type);
  return builder.CreateBitCast(builder.CreateArithmeticFence(builder.CreateBitCast(vector, floats), floats),
                               type);
}

/// Transposes a square of vectors: first within their groups of 16 bytes, and then the groups.
void transpose(llvm::IRBuilderBase& builder, std::vector<Value*>& rows) {
  const int size = static_cast<int>(rows.size());
  const int group = 128 / static_cast<int>(rows[0]->getType()->getScalarSizeInBits());
  for (int distance = 1; distance < size; distance *= 2) {
    for (int row = 0; row < size; ++row) {
      if ((row & distance) != 0) continue;
      const std::array pair{rows[row], rows[row + distance]};
      for (const int half : {0, 1}) {
        const std::vector<int> mask =
            distance < group ? interleaving(size, group, distance, half) : alternating(size, group, half);
        rows[row + half * distance] = fenced(builder, builder.CreateShuffleVector(pair[0], pair[1], mask));
      }
    }
  }
  // Two rounds of interleaving leave the middle two of every four rows exchanged.
  for (int row = 0; group == 4 && row < size; row += group) std::swap(rows[row + 1], rows[row + 2]);
}

}  // namespace

Value* resized(llvm::IRBuilderBase& builder, Value* value, int64_t lanes) {
  const int64_t own = lanes_of(value);
  if (own == lanes) return value;
  if (own == 1) return builder.CreateVectorSplat(lanes, value);
  if (lanes == 1) return builder.CreateExtractElement(value, uint64_t{0});
  std::vector<int> mask(lanes, llvm::PoisonMaskElem);
  std::iota(mask.begin(), mask.begin() + std::min(own, lanes), 0);
  return builder.CreateShuffleVector(value, mask);
}

bool emit_transposing(TileContext& context, const Stage& stage, std::vector<Loop> loops,
                      const Machine& machine) {
  const Store& store = stage.stores[0];
  const DType dtype = store.value->dtype;
  const auto computes = [](const Expr* expr) {
    return expr->kind == Expr::Kind::apply && expr->op != &ir::kBits;
  };
  if (stage.stores.size() > 1 || store.combine != nullptr || byte_size(dtype) < 4 ||
      std::ranges::count_if(stage.exprs(), computes) > kMaxOperations) {
    return false;
  }
  const int64_t width = machine.vector_bytes / byte_size(dtype);
  const std::vector<Access> touched = accesses(stage);
  const auto is_contiguous = [&](const Loop& loop, bool writes) {
    return loop.extent >= kMinExtent && std::ranges::all_of(touched, [&](const Access& access) {
             const auto stride =
                 lane_stride(context.kernel, stage, context.program.address(access.buffer, *access.indices),
                             loop.axis, width);
             return access.writes != writes || stride == 0 || stride == 1;
           });
  };
  const auto written =
      std::ranges::find_if(loops, [&](const Loop& loop) { return is_contiguous(loop, true); });
  const auto read = std::ranges::find_if(loops, [&](const Loop& loop) { return is_contiguous(loop, false); });
  if (written == loops.end() || read == loops.end() || is_contiguous(*written, false)) return false;

  const Loop along_write = *written;
  const Loop along_read = *read;
  std::erase_if(
      loops, [&](const Loop& loop) { return loop.axis == along_write.axis || loop.axis == along_read.axis; });
  llvm::IRBuilderBase& builder = context.builder;
  Point point(stage.axes.size());
  const auto at = [&](Position write_position, Position read_position, const Loop& along, int64_t lanes) {
    point[along_write.axis] = write_position;
    point[along_read.axis] = read_position;
    return PointEmitter(context, stage, point, {along.axis, lanes, width});
  };
  for_points(context, loops, point, [&] {
    for_blocks(context, along_write, width, [&](Position first_row, int64_t rows) {
      for_blocks(context, along_read, width, [&](Position first_column, int64_t columns) {
        std::vector<Value*> block(width,
                                  llvm::PoisonValue::get(register_type(builder.getContext(), dtype, width)));
        for (int64_t row = 0; row < rows; ++row) {
          block[row] = resized(
              builder, at(first_row + row, first_column, along_read, columns).value(store.value), width);
        }
        transpose(builder, block);
        for (int64_t column = 0; column < columns; ++column) {
          at(first_row, first_column + column, along_write, rows)
              .store(store, resized(builder, block[column], rows));
        }
      });
    });
  });
  return true;
}

}  // namespace gradplan::codegen::cpu

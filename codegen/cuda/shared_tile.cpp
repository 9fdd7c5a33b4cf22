#include "codegen/cuda/shared_tile.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/IntrinsicsNVPTX.h>

#include <ranges>

#include "codegen/cuda/block_product.h"
#include "codegen/llvm/scalar_ops.h"

namespace gradplan::codegen::cuda {
namespace {

using llvm::Value;

constexpr int64_t kSwizzledLines = 8;
constexpr int64_t kMinAsyncBytes = 4;
// Each copy that is written out keeps its address and its bounds in registers.
constexpr int64_t kMaxUnrolledCopies = 4;
// A window has more, but leaves the other factor few.
constexpr int64_t kMaxUnrolledWindowCopies = 16;

Value* sum_of(llvm::IRBuilderBase& builder, Value* counter, int64_t offset) {
  return counter != nullptr ? builder.CreateAdd(counter, builder.getInt32(offset)) : builder.getInt32(offset);
}

/// Which bits of a piece's number a line flips. Over eight lines, every bank group occurs once, which suits
/// ldmatrix. Over four, every pair of pieces does, which suits tf32 operands that are read across their
/// lines.
Value* flipped_pieces(llvm::IRBuilderBase& builder, Value* line, int64_t pieces) {
  Value* low = builder.CreateAnd(builder.CreateLShr(line, 2), 1);
  if (pieces == 2) return low;
  return builder.CreateOr(
      low, pieces == 4 ? builder.CreateAnd(line, 2) : builder.CreateShl(builder.CreateAnd(line, 3), 1));
}

Value* line_in_runs(llvm::IRBuilderBase& builder, const std::vector<SharedTile::Run>& runs, Value* number) {
  Value* line = builder.getInt32(0);
  for (int64_t step = 1; const auto& [count, lines_apart] : runs) {
    line = builder.CreateAdd(
        line, builder.CreateMul(digit_of(builder, number, step, count), builder.getInt32(lines_apart)));
    step *= count;
  }
  return line;
}

class Copier {
 public:
  Copier(TileContext& context, const Stage& stage, const TileSource& source, const SharedTile& tile,
         const Point& corner)
      : context_(context),
        builder_(context.builder),
        stage_(stage),
        load_(source.load),
        is_window_(!source.shape.empty()),
        shape_(is_window_ ? source.shape : stage.block_shape),
        tile_(tile),
        corner_(corner),
        line_axes_(tile.is_along_terms ? source.outer_axes : source.term_axes),
        element_axes_(tile.is_along_terms ? source.term_axes : source.outer_axes),
        lines_(tile.is_along_terms ? tile.outer : tile.terms),
        length_(tile.is_along_terms ? tile.terms : tile.outer),
        lanes_(copied_vector(context.program, stage, stage.block_shape, load_, element_axes_.back()).lanes) {}

  void emit(int64_t threads) {
    Value* thread = thread_number(builder_);
    const int64_t per_line = length_ / lanes_;
    const int64_t count = lines_ * per_line;
    const auto element_of = [&](Value* number) {
      return builder_.CreateMul(digit_of(builder_, number, 1, per_line), builder_.getInt32(lanes_));
    };
    const auto line_of = [&](Value* number) {
      return builder_.CreateUDiv(number, builder_.getInt32(per_line));
    };
    const int64_t most = is_window_ ? kMaxUnrolledWindowCopies : kMaxUnrolledCopies;
    if (count < threads || count > most * threads || per_line > threads) {
      for_each_share(builder_, thread, count, threads,
                     [&](Value* number) { copy({line_of(number)}, {element_of(number)}); });
      return;
    }
    const int64_t at_once = threads / per_line;
    for (int64_t first = 0; first < lines_; first += at_once) {
      const auto copy_own = [&] { copy({line_of(thread), first}, {element_of(thread)}); };
      first + at_once <= lines_
          ? copy_own()
          : emit_if(builder_, is_below(builder_, line_of(thread), lines_ - first), copy_own);
    }
  }

 private:
  /// Moves `point` to a place in the flattened block shape of `axes`, and gives whether the block shape has
  /// that place.
  Value* locate(const ir::Ints& axes, const Position& place, int64_t size, Point& point) {
    int64_t count = 1;
    for (const int64_t axis : axes) count *= shape_[axis];
    Value* number = sum_of(builder_, place.counter, place.offset);
    int64_t step = 1;
    for (const int64_t axis : std::views::reverse(axes)) {
      point[axis].counter = digit_of(builder_, number, step, shape_[axis]);
      step *= shape_[axis];
    }
    return count == size ? builder_.getTrue() : is_below(builder_, number, count);
  }

  void copy(const Position& line, const Position& element) {
    Point point = corner_;
    Value* is_inside = locate(line_axes_, line, lines_, point);
    is_inside = builder_.CreateAnd(is_inside, locate(element_axes_, element, length_, point));
    PointEmitter emitter(context_, stage_, point);
    Value* elements = builder_.getInt32(lanes_);
    for (const ir::Ints* axes : {&line_axes_, &element_axes_}) {
      for (const int64_t axis : *axes) {
        const int64_t extent = stage_.axes[axis].extent;
        if (extent % stage_.block_shape[axis] == 0) continue;
        // As an index, an axis of one position is a constant.
        Value* position =
            extent > 1 ? emitter.index(context_.program.pool.axis(axis, extent)) : point[axis].counter;
        const int64_t overhang = shape_[axis] - stage_.block_shape[axis];
        is_inside = builder_.CreateAnd(is_inside, is_below(builder_, position, extent + overhang));
        if (axis != element_axes_.back() || extent % lanes_ == 0) continue;
        elements = builder_.CreateSelect(is_below(builder_, position, extent - extent % lanes_), elements,
                                         builder_.getInt32(extent % lanes_));
      }
    }
    if (load_->guard() != nullptr) is_inside = builder_.CreateAnd(is_inside, emitter.value(load_->guard()));
    Value* to = tile_.is_along_terms ? tile_.address(builder_, line, element)
                                     : tile_.address(builder_, element, line);
    move(to, emitter.pointer(load_->number, load_->indices), is_inside, elements);
  }

  void move(Value* to, Value* from, Value* is_inside, Value* elements) {
    const int64_t size = byte_size(load_->dtype);
    if (lanes_ * size < kMinAsyncBytes) {
      llvm::Type* type = memory_type(builder_.getContext(), load_->dtype);
      const Variable loaded(builder_, llvm::Constant::getNullValue(type));
      emit_if(builder_, is_inside, [&] { loaded.set(builder_.CreateLoad(type, from)); });
      builder_.CreateStore(loaded.get(), to);
      return;
    }
    const llvm::Intrinsic::ID id =
        lanes_ * size == kVectorBytes     ? llvm::Intrinsic::nvvm_cp_async_cg_shared_global_16_s
        : lanes_ * size == kMinAsyncBytes ? llvm::Intrinsic::nvvm_cp_async_ca_shared_global_4_s
                                          : llvm::Intrinsic::nvvm_cp_async_ca_shared_global_8_s;
    Value* bytes = builder_.CreateMul(elements, builder_.getInt32(size));
    builder_.CreateIntrinsic(id, {to, from, builder_.CreateSelect(is_inside, bytes, builder_.getInt32(0))});
  }

  TileContext& context_;
  llvm::IRBuilderBase& builder_;
  const Stage& stage_;
  const Expr* load_;
  bool is_window_;
  const ir::Ints& shape_;
  const SharedTile& tile_;
  const Point& corner_;
  const ir::Ints& line_axes_;
  const ir::Ints& element_axes_;
  int64_t lines_;
  int64_t length_;
  int64_t lanes_;
};

}  // namespace

SharedTile SharedTile::after(llvm::IRBuilderBase& builder, Value* count, int64_t bytes) const {
  SharedTile moved = *this;
  moved.start = builder.CreatePtrAdd(start, builder.CreateMul(count, builder.getInt32(bytes)));
  return moved;
}

Value* SharedTile::address(llvm::IRBuilderBase& builder, const Position& outer_position,
                           const Position& term) const {
  Position line = is_along_terms ? outer_position : term;
  if (!runs.empty()) line = {line_in_runs(builder, runs, sum_of(builder, line.counter, line.offset))};
  const Position& element = is_along_terms ? term : outer_position;
  const int64_t size = byte_size(dtype);
  const int64_t line_bytes = this->line_bytes();
  // What the swizzle does not see stays a constant, which goes into the instruction.
  const int64_t period = std::min(line_bytes, kBanks * kBankBytes);
  const int64_t near_line = is_swizzled ? line.offset % kSwizzledLines : 0;
  const int64_t near_element = is_swizzled ? element.offset % (period / size) : 0;
  Value* own_line = sum_of(builder, line.counter, near_line);
  Value* within = builder.CreateMul(sum_of(builder, element.counter, near_element), builder.getInt32(size));
  if (is_swizzled) {
    Value* flips = flipped_pieces(builder, own_line, period / kVectorBytes);
    within = builder.CreateXor(within, builder.CreateMul(flips, builder.getInt32(kVectorBytes)));
  }
  Value* near = builder.CreateAdd(builder.CreateMul(own_line, builder.getInt32(line_bytes)), within);
  return builder.CreatePtrAdd(
      builder.CreatePtrAdd(start, near),
      builder.getInt64((line.offset - near_line) * line_bytes + (element.offset - near_element) * size));
}

bool lies_along_terms(Program& program, const TileSource& source) {
  const auto step = [&](const ir::Ints& axes) {
    const int64_t stride = std::abs(stride_along(program.address(source.load), axes.back()).value_or(0));
    return stride != 0 ? stride : INT64_MAX;
  };
  return step(source.term_axes) <= step(source.outer_axes);
}

void start_copy(TileContext& context, const Block& block, const Stage& stage, const TileSource& source,
                const SharedTile& tile, const Point& corner) {
  Copier(context, stage, source, tile, corner).emit(block.threads);
}

void end_copies(llvm::IRBuilderBase& builder) {
  builder.CreateIntrinsic(llvm::Intrinsic::nvvm_cp_async_commit_group, {});
}

void await_copies(llvm::IRBuilderBase& builder, int64_t groups) {
  builder.CreateIntrinsic(llvm::Intrinsic::nvvm_cp_async_wait_group, {builder.getInt32(groups)});
  synchronize_block(builder);
}

}  // namespace gradplan::codegen::cuda

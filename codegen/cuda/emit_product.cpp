#include <llvm/IR/IRBuilder.h>

#include <ranges>

#include "codegen/cuda/block_product.h"
#include "codegen/cuda/emitters.h"
#include "codegen/cuda/image_window.h"
#include "codegen/cuda/warp_product.h"
#include "ir/tensor.h"

namespace gradplan::codegen::cuda {
namespace {

using llvm::Value;

/// While the warps multiply one step's tiles, the copies of the next steps are on their way.
class ProductEmitter {
 public:
  ProductEmitter(TileContext& context, const Block& block, const Stage& stage, const BlockProduct& product)
      : context_(context),
        builder_(context.builder),
        block_(block),
        stage_(stage),
        product_(product),
        steps_(steps_of(stage)),
        slot_bytes_(step_bytes(product, stage.block_shape, factor_of(stage, 0)->dtype)) {
    for (size_t i = 0; const BlockProduct::Side* side : {&product.rows, &product.columns}) {
      const TileSource& source =
          sources_.at(i) = {factor_of(stage, product.row_factor ^ i), side->axes, product.terms.axes};
      const bool is_along_terms = lies_along_terms(context.program, source);
      // Plain multiplications read whole lines of such a tile, which needs no help.
      const bool is_swizzled = is_along_terms || product.precision != Precision::f32;
      tiles_.at(i++) = {source.load->dtype, side->size,  product.terms.size,
                        is_along_terms,     is_swizzled, block.shared};
    }
    tiles_[0].start =
        builder_.CreatePtrAdd(block.shared, builder_.getInt64(product.taps() * tiles_[1].bytes()));
    if (product.slides.empty()) return;
    sources_[0].shape = window_shape(product, stage.block_shape);
    tiles_[0].outer = window_lines(product, stage.block_shape);
    // With a gap, the lines of every tap are in different banks, at addresses that differ by a constant.
    tiles_[0].is_swizzled = false;
    tiles_[0].gap_bytes = kVectorBytes;
  }

  void emit() {
    Value* warp = builder_.CreateUDiv(thread_number(builder_), builder_.getInt32(kWarpThreads));
    const auto share = [&](size_t factor, int64_t size, int64_t step, int64_t warps) {
      Value* first =
          builder_.CreateMul(digit_of(builder_, warp, step, warps), builder_.getInt32(size / warps));
      return WarpProduct::Share{first, size / warps, tiles_.at(factor).is_along_terms};
    };
    const WarpProduct::Share rows = share(0, product_.rows.size, product_.column_warps, product_.row_warps);
    WarpProduct sums(builder_, product_.precision, tiles_[0].dtype, rows,
                     share(1, product_.columns.size, 1, product_.column_warps));
    // In a launch that it shares, the block may have warps to spare, which only copy.
    const int64_t warps = product_.row_warps * product_.column_warps;
    Value* multiplies =
        warps * kWarpThreads == block_.threads ? builder_.getTrue() : is_below(builder_, warp, warps);

    const int64_t ahead = product_.slots - 1;
    emit_loop(builder_, number(0), number(ahead), 1, [&](Value* step) { start_step(step); });
    emit_loop(builder_, number(0), number(steps_), 1, [&](Value* step) {
      await_copies(builder_, ahead - 1);
      start_step(builder_.CreateAdd(step, number(ahead)));
      emit_if(builder_, multiplies, [&] {
        for_each_tap([&](const ir::Ints& tap, int64_t count) {
          sums.add(rows_of_tap(tile_at(0, step), tap), columns_of_tap(tile_at(1, step), count));
        });
      });
    });
    await_copies(builder_, 0);
    emit_if(builder_, multiplies, [&] {
      sums.store(context_.pointers.at(stage_.stores[0].buffer), result_pitch(stage_),
                 used_size(stage_, product_.rows), used_size(stage_, product_.columns));
    });
  }

 private:
  int64_t steps_along(int64_t axis) const {
    return ceil_div(stage_.axes[axis].extent, stage_.block_shape[axis]);
  }

  Value* number(int64_t value) {
    return builder_.getIntN(steps_ * product_.terms.size < INT32_MAX / 2 ? 32 : 64, value);
  }

  SharedTile tile_at(size_t factor, Value* step) {
    Value* slot = builder_.CreateTrunc(digit_of(builder_, step, 1, product_.slots), builder_.getInt32Ty());
    return tiles_.at(factor).after(builder_, slot, slot_bytes_);
  }

  /// Visits the position along each slide, and the count of taps so far.
  void for_each_tap(const std::function<void(const ir::Ints&, int64_t)>& visit) const {
    Shape taps;
    for (const BlockProduct::Slide& slide : product_.slides) taps.push_back(slide.taps);
    int64_t count = 0;
    ir::for_each_index(taps, [&](const ir::Ints& tap) { visit(tap, count++); });
  }

  SharedTile columns_of_tap(const SharedTile& first, int64_t count) {
    return first.after(builder_, builder_.getInt32(count), first.bytes());
  }

  /// The part of the window that one tap sees.
  SharedTile rows_of_tap(SharedTile window, const ir::Ints& tap) {
    if (tap.empty()) return window;
    int64_t first_line = 0;
    for (int64_t apart = 1; const int64_t axis : std::views::reverse(product_.rows.axes)) {
      window.runs.push_back({stage_.block_shape[axis], apart});
      for (size_t i = 0; const BlockProduct::Slide& slide : product_.slides) {
        const int64_t shift = tap[i++] * slide.step + (slide.step < 0 ? overhang(slide) : 0);
        if (slide.position_axis == axis) first_line += shift * apart;
      }
      apart *= sources_[0].shape[axis];
    }
    return window.after(builder_, builder_.getInt32(first_line), window.line_bytes());
  }

  /// Past the last step the group is empty, so that the count of groups stays the same.
  void start_step(Value* step) {
    emit_if(builder_, is_below(builder_, step, steps_), [&] {
      Point corner(stage_.axes.size());
      int64_t stride = 1;
      for (const int64_t axis : std::views::reverse(product_.terms.axes)) {
        corner[axis].step = builder_.CreateMul(digit_of(builder_, step, stride, steps_along(axis)),
                                               number(stage_.block_shape[axis]));
        stride *= steps_along(axis);
      }
      // A window starts at the tap that reaches furthest back.
      for (const BlockProduct::Slide& slide : product_.slides)
        corner[slide.tap_axis].offset = slide.step < 0 ? slide.taps - 1 : 0;
      start_copy(context_, block_, stage_, sources_[0], tile_at(0, step), corner);
      for_each_tap([&](const ir::Ints& tap, int64_t count) {
        for (size_t i = 0; i < tap.size(); ++i) corner[product_.slides[i].tap_axis].offset = tap[i];
        start_copy(context_, block_, stage_, sources_[1], columns_of_tap(tile_at(1, step), count), corner);
      });
    });
    end_copies(builder_);
  }

  TileContext& context_;
  llvm::IRBuilderBase& builder_;
  const Block& block_;
  const Stage& stage_;
  const BlockProduct& product_;
  std::array<TileSource, 2> sources_;
  std::array<SharedTile, 2> tiles_;  ///< In the first slot.
  int64_t steps_;
  int64_t slot_bytes_;
};

}  // namespace

void emit_product(TileContext& context, const Block& block, const Stage& stage) {
  ProductEmitter(context, block, stage, *stage.block_product()).emit();
}

}  // namespace gradplan::codegen::cuda

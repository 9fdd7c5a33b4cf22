// Attention in the manner of FlashAttention (Dao and others, 2022): a block keeps its own rows in shared
// memory and walks the others in steps, so that only one tile of scores ever exists. The gradients of the
// queries and of the keys each have their own walk, where atomics would make the order of their sums vary.

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/IntrinsicsNVPTX.h>

#include <cmath>
#include <numbers>

#include "codegen/cuda/attention.h"
#include "codegen/cuda/block_product.h"
#include "codegen/cuda/emitters.h"
#include "codegen/cuda/warp_product.h"
#include "codegen/kernel/attention_stage.h"
#include "codegen/llvm/scalar_ops.h"

namespace gradplan::codegen::cuda {
namespace {

using ir::AttentionPart;
using llvm::Value;

class AttentionEmitter {
 public:
  AttentionEmitter(TileContext& context, const Block& block, const Stage& stage)
      : context_(context),
        builder_(context.builder),
        block_(block),
        stage_(stage),
        attention_(attention_of(stage)),
        operands_(tiles_of(stage)),
        own_(own_axis(stage)),
        walked_(walked_axis(stage)),
        step_(stage.block_shape[walked_]),
        dtype_(load_of(operands_.own[0])->dtype),
        finds_norm_(attention_.operands[Attention::largest] == nullptr),
        scales_late_(attention_.operands[Attention::mask] == nullptr && attention_.scale > 0 &&
                     attention_.precision != Precision::f32) {
    Value* warp = builder_.CreateUDiv(thread_number(builder_), builder_.getInt32(kWarpThreads));
    rows_ = {builder_.CreateMul(warp, builder_.getInt32(kAttentionWarpRows)), kAttentionWarpRows};
    for (size_t i = 0; i < 2; ++i) {
      if (operands_.own.at(i) != nullptr)
        own_tiles_.at(i) = add_tile(stage.block_shape[own_], stage.block_shape[width_axis(i)], 1);
      if (operands_.walked.at(i) != nullptr)
        walked_tiles_.at(i) = add_tile(step_, stage.block_shape[width_axis(i)], 2);
    }
    for (const Store& store : stage.stores) {
      if (store.part == AttentionPart::norm) continue;
      const size_t operand = column_axis(stage, store) == attention_.value_axis ? 1 : 0;
      results_.push_back({&store, operand,
                          add_tile(stage.block_shape[own_], step_, operands_.weights > 0 ? 1 : 0),
                          product(stage.block_shape[width_axis(operand)], false)});
    }
  }

  void emit() {
    const WarpProduct layout = product(step_, true);
    for (size_t row = 0; finds_norm_ && row < layout.rows().size(); ++row) {
      largest_.emplace_back(builder_, real(-INFINITY));
      sum_.emplace_back(builder_, real(0));
    }
    const auto [begin, end] = walked_range();
    emit_if(builder_, builder_.CreateICmpSLT(begin, end), [&] {
      for (size_t i = 0; i < 2; ++i) copy(operands_.own.at(i), own_, i, own_tiles_.at(i), nullptr);
      start_step(begin);
      emit_loop(builder_, begin, end, step_, [&](Value* first) {
        await_copies(builder_, 0);
        Value* next = builder_.CreateAdd(first, builder_.getInt32(step_));
        emit_if(builder_, builder_.CreateICmpSLT(next, end), [&] { start_step(next); });
        walk_step(first);
      });
    });
    synchronize_block(builder_);
    if (finds_norm_) finish_norm(layout);
    for (size_t row = 0; divides_late() && row < layout.rows().size(); ++row) {
      Point point(stage_.axes.size());
      point[own_] = {builder_.CreateSub(clamped(layout.rows()[row], own_origin(), own_), own_origin())};
      scale_row(row,
                PointEmitter(context_, stage_, point).value(attention_.operands[Attention::inverse_sum]));
    }
    for (const Result& result : results_) {
      for (size_t row = 0; scales_late_ && result.operand == 0 && row < layout.rows().size(); ++row)
        scale_row(result.sums, row, real(attention_.scale));
      const int64_t axis = width_axis(result.operand);
      result.sums.store(context_.pointers.at(result.store->buffer), result_pitch(stage_.block_shape[axis]),
                        std::min(stage_.block_shape[own_], stage_.axes[own_].extent),
                        stage_.axes[axis].extent);
    }
  }

 private:
  /// A sum over the walk of `weights` times one of the walked operands.
  struct Result {
    const Store* store;
    size_t operand;  ///< 1 for the weights themselves, and 0 for the scores' cotangents.
    SharedTile weights;
    WarpProduct sums;
  };

  Value* real(double value) { return llvm::ConstantFP::get(builder_.getFloatTy(), value); }
  /// Where a row of results belongs to one query, it takes that query's inverse sum once, after the walk.
  bool divides_late() const { return !finds_norm_ && own_ == attention_.query_axis; }
  int64_t width_axis(size_t operand) const {
    return operand == 0 ? attention_.width_axis : attention_.value_axis;
  }

  SharedTile add_tile(int64_t lines, int64_t width, int64_t copies) {
    const SharedTile tile{.dtype = dtype_,
                          .outer = lines,
                          .terms = width,
                          .start = builder_.CreatePtrAdd(block_.shared, builder_.getInt64(used_bytes_))};
    used_bytes_ += copies * tile.bytes();
    return tile;
  }

  WarpProduct product(int64_t columns, bool is_along_terms) {
    return {builder_, attention_.precision, dtype_, rows_, {builder_.getInt32(0), columns, is_along_terms}};
  }

  Value* own_origin() {
    const int64_t grid_axis = stage_.axes[own_].grid_axis;
    return grid_axis == kNone ? builder_.getInt32(0)
                              : builder_.CreateTrunc(context_.origins[grid_axis], builder_.getInt32Ty());
  }

  /// Leaves out the steps that a causal mask hides altogether.
  std::pair<Value*, Value*> walked_range() {
    Value* begin = builder_.getInt32(0);
    Value* end = builder_.getInt32(stage_.axes[walked_].extent);
    if (!attention_.is_causal) return {begin, end};
    if (walked_ == attention_.query_axis)
      return {builder_.CreateAnd(own_origin(), builder_.getInt32(-step_)), end};
    Value* seen = builder_.CreateAdd(own_origin(), builder_.getInt32(stage_.block_shape[own_]));
    return {begin, builder_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, seen, end)};
  }

  SharedTile walked_tile(size_t operand, Value* first) {
    const SharedTile& tile = walked_tiles_.at(operand);
    return tile.after(builder_, digit_of(builder_, first, step_, 2), tile.bytes());
  }

  void copy(const Expr* factor, int64_t axis, size_t operand, const SharedTile& tile, Value* first) {
    if (factor == nullptr) return;
    Point corner(stage_.axes.size());
    corner[axis].step = first;
    start_copy(context_, block_, stage_, {load_of(factor), {axis}, {width_axis(operand)}}, tile, corner);
  }

  void start_step(Value* first) {
    for (size_t i = 0; i < 2 && operands_.walked.at(i) != nullptr; ++i)
      copy(operands_.walked.at(i), walked_, i, walked_tile(i, first), first);
    end_copies(builder_);
  }

  /// A position within the axis, for one from `origin` that may be past its end.
  Value* clamped(const Position& position, Value* origin, int64_t axis) {
    Value* whole =
        builder_.CreateAdd(builder_.CreateAdd(origin, position.counter), builder_.getInt32(position.offset));
    if (stage_.axes[axis].extent % stage_.block_shape[axis] == 0) return whole;
    return builder_.CreateBinaryIntrinsic(llvm::Intrinsic::umin, whole,
                                          builder_.getInt32(stage_.axes[axis].extent - 1));
  }

  /// The hardware's exponential is good to two units in the last place, and ten times as quick as our own.
  Value* power_of_two(Value* power) {
    return builder_.CreateIntrinsic(builder_.getFloatTy(), llvm::Intrinsic::nvvm_ex2_approx_ftz, {power});
  }

  Value* times_log2e(Value* x) { return builder_.CreateFMul(x, real(std::numbers::log2e)); }

  Value* exp_of_difference(Value* x, Value* y) {
    return power_of_two(scales_late_ ? builder_.CreateFSub(times_log2e(x), times_log2e(y))
                                     : times_log2e(builder_.CreateFSub(x, y)));
  }

  Value* raised(Value* score, Value* shift) {
    if (!scales_late_) return exp_of_difference(score, shift);
    return power_of_two(builder_.CreateFMA(score, real(attention_.scale * std::numbers::log2e),
                                           builder_.CreateFNeg(times_log2e(shift))));
  }

  /// What a row's exponentials are taken relative to. A row that has seen nothing yet has only zeros.
  Value* shift_of(Value* largest) {
    return builder_.CreateSelect(builder_.CreateFCmpOEQ(largest, real(-INFINITY)), real(0), largest);
  }

  /// The score, or -inf if the pair is hidden or past the end of the walk.
  Value* unless_hidden(Value* score, const Position& row, const Position& column, Value* first) {
    const int64_t extent = stage_.axes[walked_].extent;
    Value* is_seen = extent % step_ == 0 ? builder_.getTrue()
                                         : is_below(builder_, builder_.CreateAdd(first, column.counter),
                                                    std::max<int64_t>(extent - column.offset, 0));
    Value* query = clamped(row, own_origin(), own_);
    Value* key = clamped(column, first, walked_);
    if (walked_ == attention_.query_axis) std::swap(query, key);
    if (attention_.is_causal) is_seen = builder_.CreateAnd(is_seen, builder_.CreateICmpULE(key, query));
    return builder_.CreateSelect(is_seen, score, real(-INFINITY));
  }

  /// Only a step on the diagonal or at the end has any to hide.
  void hide_pairs(const WarpProduct& scores, Value* first) {
    const int64_t extent = stage_.axes[walked_].extent;
    Value* has_any = extent % step_ == 0 ? builder_.getFalse()
                                         : builder_.CreateICmpSGT(first, builder_.getInt32(extent - step_));
    if (attention_.is_causal) {
      const bool walks_keys = walked_ == attention_.key_axis;
      Value* last_key = builder_.CreateAdd(walks_keys ? first : own_origin(),
                                           builder_.getInt32(stage_.block_shape[attention_.key_axis] - 1));
      has_any =
          builder_.CreateOr(has_any, builder_.CreateICmpSGT(last_key, walks_keys ? own_origin() : first));
    }
    emit_if(builder_, has_any, [&] {
      for (size_t row = 0; row < scores.rows().size(); ++row) {
        for (size_t column = 0; column < scores.columns().size(); ++column) {
          const Variable& score = scores.at(row, column);
          score.set(unless_hidden(score.get(), scores.rows()[row], scores.columns()[column], first));
        }
      }
    });
  }

  void walk_step(Value* first) {
    // Each becomes what a result sums with: the scores' cotangents, and the weights.
    std::array<std::optional<WarpProduct>, 2> factors;
    const WarpProduct& weights = factors[1].emplace(product(step_, true));
    factors[1]->add(own_tiles_[0], walked_tile(0, first));
    if (operands_.own[1] != nullptr)
      factors[0].emplace(product(step_, true)).add(own_tiles_[1], walked_tile(1, first));
    if (scales_late_) hide_pairs(weights, first);
    for (size_t row = 0; row < weights.rows().size(); ++row) weigh_row(weights, factors[0], row, first);

    if (operands_.weights > 0) {
      for (const Result& result : results_) write_tile(*factors.at(result.operand), result.weights);
      synchronize_warp(builder_);
    }
    for (Result& result : results_) {
      const SharedTile walked = walked_tile(result.operand, first).transposed();
      operands_.weights > 0 ? result.sums.add(result.weights, walked)
                            : result.sums.add(*factors.at(result.operand), walked);
    }
  }

  /// Turns a row of products into weights, and the weights' cotangents into those of the scores.
  void weigh_row(const WarpProduct& weights, const std::optional<WarpProduct>& cotangents, size_t row,
                 Value* first) {
    Value* own = clamped(weights.rows()[row], own_origin(), own_);
    std::vector<Value*> kept;  // 1 or 0 for each column, if there is dropout.
    for (size_t column = 0; column < weights.columns().size(); ++column) {
      Point point(stage_.axes.size());
      point[own_] = {builder_.CreateSub(own, own_origin())};
      point[walked_] = {clamped(weights.columns()[column], first, walked_)};
      PointEmitter pair(context_, stage_, point);
      const auto has = [&](Attention::Role role) { return attention_.operands.at(role) != nullptr; };
      const auto operand = [&](Attention::Role role) { return pair.value(attention_.operands.at(role)); };
      Value* weight = weights.at(row, column).get();
      if (!scales_late_) {
        weight = builder_.CreateFMul(weight, real(attention_.scale));
        if (has(Attention::mask)) weight = builder_.CreateFAdd(weight, operand(Attention::mask));
        weight = unless_hidden(weight, weights.rows()[row], weights.columns()[column], first);
      }
      if (!finds_norm_) weight = raised(weight, operand(Attention::largest));
      if (!finds_norm_ && !divides_late())
        weight = builder_.CreateFMul(weight, operand(Attention::inverse_sum));
      weights.at(row, column).set(weight);
      if (has(Attention::kept))
        kept.push_back(builder_.CreateSelect(operand(Attention::kept), real(1), real(0)));
      if (!cotangents) continue;
      Value* cotangent = cotangents->at(row, column).get();
      if (!kept.empty()) cotangent = builder_.CreateFMul(cotangent, kept.back());
      cotangent = builder_.CreateFMul(builder_.CreateFSub(cotangent, operand(Attention::overlap)), weight);
      cotangents->at(row, column)
          .set(scales_late_ ? cotangent : builder_.CreateFMul(cotangent, real(attention_.scale)));
    }
    if (finds_norm_) raise_row(weights, row);
    for (size_t column = 0; column < kept.size(); ++column)
      weights.at(row, column).set(builder_.CreateFMul(weights.at(row, column).get(), kept[column]));
  }

  /// Replaces a row's scores with their exponentials, and rescales the row's sums if its largest score has
  /// grown.
  void raise_row(const WarpProduct& scores, size_t row) {
    const auto larger = [&](Value* x, Value* y) { return builder_.CreateMaxNum(x, y); };
    Value* largest = scores.at(row, 0).get();
    for (size_t column = 1; column < scores.columns().size(); ++column)
      largest = larger(largest, scores.at(row, column).get());
    largest = scores.across_row(largest, larger);
    largest = larger(largest_[row].get(),
                     scales_late_ ? builder_.CreateFMul(largest, real(attention_.scale)) : largest);
    Value* shift = shift_of(largest);
    Value* decay = exp_of_difference(largest_[row].get(), shift);
    largest_[row].set(largest);
    Value* sum = builder_.CreateFMul(sum_[row].get(), decay);
    for (size_t column = 0; column < scores.columns().size(); ++column) {
      scores.at(row, column).set(raised(scores.at(row, column).get(), shift));
      sum = builder_.CreateFAdd(sum, scores.at(row, column).get());
    }
    sum_[row].set(sum);
    scale_row(row, decay);
  }

  void scale_row(const WarpProduct& sums, size_t row, Value* factor) {
    for (size_t column = 0; column < sums.columns().size(); ++column)
      sums.at(row, column).set(builder_.CreateFMul(sums.at(row, column).get(), factor));
  }

  void scale_row(size_t row, Value* factor) {
    for (const Result& result : results_) scale_row(result.sums, row, factor);
  }

  void write_tile(const WarpProduct& values, const SharedTile& tile) {
    for (size_t row = 0; row < values.rows().size(); ++row) {
      for (size_t column = 0; column < values.columns().size(); column += values.run()) {
        Value* packed =
            llvm::PoisonValue::get(llvm::FixedVectorType::get(builder_.getFloatTy(), values.run()));
        for (int64_t i = 0; i < values.run(); ++i)
          packed = builder_.CreateInsertElement(packed, values.at(row, column + i).get(), i);
        if (is_narrow(dtype_)) packed = emit_convert(builder_, packed, DType::f32, dtype_);
        builder_.CreateAlignedStore(packed,
                                    tile.address(builder_, values.rows()[row], values.columns()[column]),
                                    llvm::Align(values.run() * byte_size(dtype_)));
      }
    }
  }

  void finish_norm(const WarpProduct& layout) {
    const Store* norm = store_of(stage_, AttentionPart::norm);
    for (size_t row = 0; row < layout.rows().size(); ++row) {
      Value* sum =
          layout.across_row(sum_[row].get(), [&](Value* x, Value* y) { return builder_.CreateFAdd(x, y); });
      Value* inverse = builder_.CreateSelect(builder_.CreateFCmpOEQ(sum, real(0)), real(0),
                                             builder_.CreateFDiv(real(1), sum));
      scale_row(row, inverse);
      if (norm == nullptr) continue;
      Point point(stage_.axes.size());
      const Position& position = point[own_] = layout.rows()[row];
      Value* is_within = is_below(builder_, builder_.CreateAdd(own_origin(), position.counter),
                                  std::max<int64_t>(stage_.axes[own_].extent - position.offset, 0));
      emit_if(builder_, builder_.CreateAnd(is_within, layout.leads_row()), [&] {
        for (Value* number : {shift_of(largest_[row].get()), inverse}) {
          PointEmitter(context_, stage_, point).store(*norm, number);
          ++point[attention_.norm_axis].offset;
        }
      });
    }
  }

  TileContext& context_;
  llvm::IRBuilderBase& builder_;
  const Block& block_;
  const Stage& stage_;
  const Attention& attention_;
  AttentionTiles operands_;
  int64_t own_;
  int64_t walked_;
  int64_t step_;
  DType dtype_;
  bool finds_norm_;
  /// The scale joins the exponential's own factor, and the gradients take it once at the end. That rounds a
  /// row's largest score once more, which a huge mask or f32 could not bear.
  bool scales_late_;
  WarpProduct::Share rows_;
  int64_t used_bytes_ = 0;
  std::array<SharedTile, 2> own_tiles_;
  std::array<SharedTile, 2> walked_tiles_;  ///< Each is the first of two.
  std::vector<Result> results_;
  std::vector<Variable> largest_;  ///< For each of the thread's rows.
  std::vector<Variable> sum_;      ///< Over the thread's own columns.
};

}  // namespace

void emit_attention(TileContext& context, const Block& block, const Stage& stage) {
  AttentionEmitter(context, block, stage).emit();
}

}  // namespace gradplan::codegen::cuda

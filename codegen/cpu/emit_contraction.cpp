#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/IntrinsicsX86.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "codegen/cpu/prefetch_queue.h"
#include "codegen/cpu/stage_emitters.h"
#include "codegen/llvm/scalar_ops.h"

namespace gradplan::codegen::cpu {
namespace {

using llvm::Value;

// The innermost loop is unrolled to about this many FMAs.
constexpr int64_t kUnrolledProducts = 48;
// With fewer products in all, unrolling gains less than it costs to compile.
constexpr double kMinUnrolledWork = 1 << 20;
constexpr int64_t kMaxUnroll = 4;

class ContractionStage {
 public:
  ContractionStage(TileContext& context, const Stage& stage, const Machine& machine)
      : context_(context),
        builder_(context.builder),
        stage_(stage),
        store_(stage.stores[0]),
        tile_(*stage.register_tile()),
        dtype_(store_.value->dtype),
        width_(tile_.lanes),
        panel_(tile_.panel()),
        point_(stage.axes.size()),
        queue_(context, stage, machine) {
    int64_t terms = 1;
    const ir::Ints own{tile_.vector_axis, tile_.inner.axis, tile_.outer.axis};
    for (const Loop& loop : step_loops(context.program, context.kernel, stage, own)) {
      if (loop.reduced) terms *= loop.extent;
      if (std::ranges::find(own, loop.axis) == own.end())
        (loop.reduced                                            ? reduced_
         : depends_on_axis(store_.value->operands[1], loop.axis) ? outermost_
                                                                 : parallel_)
            .push_back(loop);
    }
    // The vector operand takes most of the bandwidth, so it is the one that is read in order.
    const Index address = context.program.address(store_.value->operands[1]);
    std::ranges::stable_sort(reduced_, std::greater<>(), [&](const Loop& loop) {
      return std::abs(stride_along(address, loop.axis).value_or(0));
    });
    panel_stays_in_l1_ = terms * panel_ * byte_size(dtype_) <= machine.l1_bytes * 3 / 4;
    for (size_t side = 0; side < 2; ++side) lookahead_.at(side) = lookahead(side, machine);
  }

  void emit() {
    for_points(context_, outermost_, point_, [&] { emit_product(); });
  }

 private:
  /// Whichever operand's slice fits in L1 stays there while the other streams past.
  void emit_product() {
    if (panel_stays_in_l1_) {
      for_panels(
          [&](int64_t columns) { for_rows([&](const Rows& rows) { emit_registers(rows, columns); }); });
    } else {
      for_rows(
          [&](const Rows& rows) { for_panels([&](int64_t columns) { emit_registers(rows, columns); }); });
    }
  }

  /// A buffer's elements around the current point. Every offset from it is a constant.
  struct View {
    Value* pointer;
    Index address;
  };

  struct Rows {
    int64_t outer;
    int64_t inner;
    int64_t count() const { return outer * inner; }
  };

  /// How far on, in elements, an operand's next matrix of a batch lies, or 0 if it needs no prefetch. The
  /// hardware does not see such a jump coming.
  int64_t lookahead(size_t side, const Machine& machine) const {
    const Expr* load = store_.value->operands[side];
    const Buffer& buffer = context_.program.buffers[load->number];
    if (buffer.is_scratch || buffer.bytes() <= 2 * machine.l2_bytes || reduced_.empty()) return 0;
    const Index address = context_.program.address(load);
    for (const Loop& loop : std::views::reverse(outermost_)) {
      if (const int64_t stride = stride_along(address, loop.axis).value_or(0); stride != 0) return stride;
    }
    return 0;
  }

  void prefetch(Value* pointer, int64_t elements) {
    Value* ahead = builder_.CreateConstGEP1_64(memory_type(builder_.getContext(), dtype_), pointer, elements);
    emit_prefetch(builder_, ahead);
  }

  /// One request for each cache line that these terms will read in the next matrix.
  void prefetch_next(const View& view, size_t side, const Rows& rows, int64_t columns, int64_t terms) {
    if (lookahead_.at(side) == 0) return;
    const int64_t line = kCacheLineBytes / byte_size(dtype_);
    int64_t last = INT64_MIN;
    std::set<int64_t> offsets;
    for (int64_t term = 0; term < terms; ++term) {
      for (int64_t row = 0; row < (side == 0 ? rows.count() : 1); ++row) {
        for (int64_t column = 0; column < (side == 0 ? 1 : columns); column += line)
          offsets.insert(offset_of(view, rows, row, column, term));
      }
    }
    for (const int64_t offset : offsets) {
      if (offset >= last + line) prefetch(view.pointer, (last = offset) + lookahead_.at(side));
    }
  }

  void for_blocks_of(int64_t axis, int64_t block, const std::function<void(int64_t)>& body) {
    for_blocks(context_, step_loop(context_.kernel, stage_, axis), block, [&](Position start, int64_t size) {
      if (axis != kNone) point_[axis] = start;
      body(size);
    });
  }

  void for_panels(const std::function<void(int64_t)>& body) {
    for_blocks_of(tile_.vector_axis, panel_, body);
  }

  void for_rows(const std::function<void(const Rows&)>& body) {
    for_points(context_, parallel_, point_, [&] {
      for_blocks_of(tile_.outer.axis, tile_.outer.count, [&](int64_t outer) {
        for_blocks_of(tile_.inner.axis, tile_.inner.count, [&](int64_t inner) { body({outer, inner}); });
      });
    });
  }

  View view(BufferId buffer, const Indices& indices) {
    return {PointEmitter(context_, stage_, point_).pointer(buffer, indices),
            context_.program.address(buffer, indices)};
  }

  int64_t offset_of(const View& view, const Rows& rows, int64_t row, int64_t column, int64_t term) const {
    const auto stride = [&](int64_t axis) { return stride_along(view.address, axis).value_or(0); };
    return row / rows.inner * stride(tile_.outer.axis) + row % rows.inner * stride(tile_.inner.axis) +
           column + (term > 0 ? term * stride(reduced_.back().axis) : 0);
  }

  Value* element(const View& view, const Rows& rows, int64_t row, int64_t column, int64_t term = 0) {
    return builder_.CreateGEP(memory_type(builder_.getContext(), dtype_), view.pointer,
                              builder_.getInt64(offset_of(view, rows, row, column, term)));
  }

  Value* load(Value* pointer, int64_t lanes) {
    return builder_.CreateAlignedLoad(memory_type(builder_.getContext(), dtype_, lanes), pointer,
                                      llvm::Align(byte_size(dtype_)));
  }

  void emit_registers(const Rows& rows, int64_t columns) {
    ir::Ints lanes;
    for (int64_t done = 0; done < columns; done += width_) lanes.push_back(std::min(width_, columns - done));
    std::vector<Variable> sums;
    for (int64_t row = 0; row < rows.count(); ++row) {
      for (const int64_t count : lanes)
        sums.emplace_back(builder_,
                          emit_constant(builder_.getContext(), dtype_, {}, is_paired() ? width_ : count));
    }

    for_points(context_, std::span(reduced_).first(reduced_.size() - (reduced_.empty() ? 0 : 1)), point_,
               [&] { emit_innermost_loop(rows, lanes, sums); });

    for (size_t i = 0; i < sums.size() && is_paired(); ++i)
      sums[i] = Variable(builder_, resized(builder_, sums[i].get(), lanes[i % lanes.size()]));
    const View result = view(store_.buffer, store_.indices);
    const auto for_sums = [&](const std::function<void(const Variable&, Value*, int64_t)>& visit) {
      for (int64_t i = 0; i < std::ssize(sums); ++i) {
        const int64_t vector = i % std::ssize(lanes);
        visit(sums[i], element(result, rows, i / std::ssize(lanes), vector * width_), lanes[vector]);
      }
    };
    if (context_.is_first_step != nullptr) {
      emit_if(builder_, builder_.CreateNot(context_.is_first_step), [&] {
        for_sums([&](const Variable& sum, Value* place, int64_t count) {
          sum.set(builder_.CreateFAdd(sum.get(), load(place, count)));
        });
      });
    }
    for_sums([&](const Variable& sum, Value* place, int64_t) {
      builder_.CreateAlignedStore(sum.get(), place, llvm::Align(byte_size(dtype_)));
    });
  }

  int64_t choose_unroll(const Rows& rows, const ir::Ints& lanes) const {
    // A register tile at an edge does only its share of the products.
    auto products = static_cast<double>(stage_.points());
    const auto count_edge = [&](int64_t axis, int64_t size, int64_t whole) {
      if (size < whole) products *= static_cast<double>(size) / static_cast<double>(stage_.axes[axis].extent);
    };
    count_edge(tile_.outer.axis, rows.outer, tile_.outer.count);
    count_edge(tile_.inner.axis, rows.inner, tile_.inner.count);
    count_edge(tile_.vector_axis, std::ssize(lanes) * width_, panel_);
    if (products < kMinUnrolledWork) return 1;
    return std::clamp<int64_t>(kUnrolledProducts / (rows.count() * std::ssize(lanes)), 1, kMaxUnroll);
  }

  /// The operands' pointers move along with it, which spares each load an index register.
  void emit_innermost_loop(const Rows& rows, const ir::Ints& lanes, const std::vector<Variable>& sums) {
    const Loop loop = reduced_.empty() ? Loop() : reduced_.back();
    const int64_t unroll = loop.extent < kMaxUnroll ? loop.extent : choose_unroll(rows, lanes);
    const std::vector<const Expr*>& operands = store_.value->operands;
    std::array views{view(operands[0]->number, operands[0]->indices),
                     view(operands[1]->number, operands[1]->indices)};
    const std::array pointers{Variable(builder_, views[0].pointer), Variable(builder_, views[1].pointer)};
    for_blocks(context_, loop, unroll, [&](Position /*start*/, int64_t terms) {
      for (size_t side = 0; side < 2; ++side) views.at(side).pointer = pointers.at(side).get();
      emit_products(views[0], views[1], rows, lanes, terms, sums);
      for (size_t side = 0; side < 2 && !reduced_.empty(); ++side)
        pointers.at(side).set(element(views.at(side), rows, 0, 0, terms));
    });
  }

  /// Whether one term reads elements that another term reads for another row, as neighbouring windows do.
  bool rows_slide_along_terms() const {
    return std::ranges::any_of(store_.value->operands[0]->indices, [&](const Index& index) {
      return depends_on_axis(index, reduced_.back().axis) &&
             (depends_on_axis(index, tile_.inner.axis) || depends_on_axis(index, tile_.outer.axis));
    });
  }

  /// The same pointer, unknown to the optimizer. It would otherwise keep such elements in registers that the
  /// sums need, although loading one again is free.
  Value* opaque(Value* pointer) {
    auto* type = llvm::FunctionType::get(pointer->getType(), {pointer->getType()}, false);
    llvm::CallInst* call = builder_.CreateCall(llvm::InlineAsm::get(type, "", "=r,0", false), {pointer});
    call->setDoesNotAccessMemory();
    call->setDoesNotThrow();
    return call;
  }

  void emit_products(View broadcast, const View& panel, const Rows& rows, const ir::Ints& lanes,
                     int64_t terms, const std::vector<Variable>& sums) {
    const bool varies = stride_along(broadcast.address, tile_.vector_axis) != 0;
    const bool slides = terms > 1 && rows_slide_along_terms();
    queue_.request(terms * std::ssize(sums) * width_);
    prefetch_next(broadcast, 0, rows, 1, terms);
    prefetch_next(panel, 1, rows, std::ssize(lanes) * width_, terms);
    for (int64_t term = 0; term < terms; ++term) {
      if (slides && term > 0) broadcast.pointer = opaque(broadcast.pointer);
      std::vector<Value*> vectors;
      vectors.reserve(lanes.size());
      for (int64_t i = 0; i < std::ssize(lanes); ++i)
        vectors.push_back(load(element(panel, rows, 0, i * width_, term), lanes[i]));
      for (int64_t row = 0; row < rows.count(); ++row) {
        Value* scalar = varies ? nullptr : load(element(broadcast, rows, row, 0, term), 1);
        for (size_t i = 0; i < lanes.size(); ++i) {
          const Variable& sum = sums[row * lanes.size() + i];
          Value* factor = varies ? load(element(broadcast, rows, row, i * width_, term), lanes[i]) : scalar;
          sum.set(multiply_add(factor, vectors[i], sum.get()));
        }
      }
    }
  }

  /// Such sums always fill a register.
  bool is_paired() const { return tile_.terms == 2; }

  Value* multiply_add(Value* factor, Value* vector, Value* sum) {
    factor = resized(builder_, factor, lanes_of(sum));
    if (!is_paired()) return builder_.CreateFMA(factor, vector, sum);
    llvm::Type* pairs = llvm::FixedVectorType::get(builder_.getBFloatTy(), 2 * width_);
    Value* first = builder_.CreateBitCast(resized(builder_, vector, width_), pairs);
    return builder_.CreateIntrinsic(llvm::Intrinsic::x86_avx512bf16_dpbf16ps_512,
                                    {sum, first, builder_.CreateBitCast(factor, pairs)});
  }

  TileContext& context_;
  llvm::IRBuilderBase& builder_;
  const Stage& stage_;
  const Store& store_;
  const RegisterTile& tile_;
  DType dtype_;
  int64_t width_;
  int64_t panel_;
  Point point_;
  PrefetchQueue queue_;
  std::vector<Loop> outermost_;  ///< Each of their points has a vector operand of its own.
  std::vector<Loop> parallel_;
  std::vector<Loop> reduced_;
  bool panel_stays_in_l1_ = false;
  std::array<int64_t, 2> lookahead_{};
};

}  // namespace

void emit_contraction(TileContext& context, const Stage& stage, const Machine& machine) {
  ContractionStage(context, stage, machine).emit();
}

}  // namespace gradplan::codegen::cpu

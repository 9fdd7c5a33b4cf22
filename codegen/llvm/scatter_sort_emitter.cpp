#include "codegen/llvm/scatter_sort_emitter.h"

#include <llvm/IR/IRBuilder.h>

#include "codegen/kernel/scatter_sort.h"
#include "codegen/llvm/scalar_ops.h"

namespace gradplan::codegen {
namespace {

using llvm::Value;

Value* stored_value(TileContext& context, PointEmitter& emitter, const Store& store) {
  return emitter.value(context.program.load(store.buffer, store.indices));
}

/// The scalar `value` in as many lanes as `like` has.
Value* in_lanes_of(llvm::IRBuilderBase& builder, Value* like, Value* value) {
  return lanes_of(like) > 1 ? builder.CreateVectorSplat(lanes_of(like), value) : value;
}

/// The line of results is the heap, and its root is the last of the terms kept so far. A term is one integer,
/// its key above its position, so terms never tie. If that fits in a result, the heap holds whole terms and
/// no key is looked up again.
class HeapSort {
 public:
  HeapSort(TileContext& context, const Stage& stage, Point point)
      : context_(context),
        builder_(context.builder),
        stage_(stage),
        line_(*stage.line()),
        point_(std::move(point)),
        is_packed_(byte_size(stage.stores[0].value->dtype) <= 4 &&
                   stage.axes[line_.term_axis].extent <= INT32_MAX),
        half_(builder_.getIntNTy(is_packed_ ? 32 : 64)) {}

  void emit(Team& team) {
    const int64_t kept = stage_.axes[line_.line_axis].extent;
    team.lead([&] {
      count(0, kept, [&](Value* slot) { set(slot, term(slot)); });
      count(0, kept / 2, [&](Value* done) {
        Value* slot = builder_.CreateSub(number(kept / 2 - 1), done);
        sift_down(get(slot), slot, number(kept));
      });
    });
    if (kept < stage_.axes[line_.term_axis].extent) offer_the_rest(team, kept);
    team.lead([&] {
      count(1, kept, [&](Value* done) {
        Value* size = builder_.CreateSub(number(kept), done);
        Value* displaced = get(size);
        write(size, position_of(get(number(0))));
        sift_down(displaced, number(0), size);
      });
      write(number(0), position_of(get(number(0))));
    });
  }

 private:
  Value* number(int64_t value) { return builder_.getInt64(value); }

  void count(int64_t begin, int64_t end, const std::function<void(Value*)>& body) {
    if (begin < end) emit_loop(builder_, number(begin), number(end), 1, body);
  }

  PointEmitter at(int64_t axis, Value* position) {
    Point point = point_;
    point[axis] = {position};
    return {context_, stage_, std::move(point)};
  }

  Value* key_at(PointEmitter& emitter) {
    const Expr* value = stage_.stores[0].value;
    Value* key = sort_key(builder_, emitter.value(value), value->dtype);
    key = builder_.CreateSExt(key, key->getType()->getWithNewType(half_));
    return stage_.as<Sort>()->is_descending ? builder_.CreateNot(key) : key;
  }

  Value* term(Value* position) {
    PointEmitter emitter = at(line_.term_axis, position);
    llvm::Type* whole = half_->getExtendedType();
    Value* high = builder_.CreateShl(builder_.CreateZExt(key_at(emitter), whole), half_->getBitWidth());
    return builder_.CreateOr(high, builder_.CreateZExt(position, whole));
  }

  Value* key_of(Value* term) {
    return builder_.CreateTrunc(builder_.CreateLShr(term, half_->getBitWidth()), half_);
  }
  Value* position_of(Value* term) {
    return builder_.CreateZExt(builder_.CreateTrunc(term, half_), builder_.getInt64Ty());
  }

  void write(Value* slot, Value* result) { at(line_.line_axis, slot).store(stage_.stores[0], result); }
  void set(Value* slot, Value* term) { write(slot, is_packed_ ? term : position_of(term)); }

  Value* get(Value* slot) {
    PointEmitter emitter = at(line_.line_axis, slot);
    Value* held = stored_value(context_, emitter, stage_.stores[0]);
    return is_packed_ ? held : term(held);
  }

  /// A term enters the heap only if it beats the root, which gets rarer as the sort goes on. At a tie the
  /// earlier term stays.
  void offer_the_rest(Team& team, int64_t kept) {
    const Variable threshold(builder_, llvm::Constant::getNullValue(half_));
    const auto read_root = [&] { threshold.set(key_of(get(number(0)))); };
    const auto beats_root = [&](Value* key) {
      return builder_.CreateICmpSLT(key, in_lanes_of(builder_, key, threshold.get()));
    };
    const auto lead = [&](const std::function<void()>& body) {
      team.lead(body);
      threshold.set(team.agree(threshold.get()));
    };
    const auto offer = [&](Value* position) {
      Value* next = term(position);
      Value* is_new = builder_.CreateICmpSGE(position, number(kept));
      emit_if(builder_, builder_.CreateAnd(is_new, beats_root(key_of(next))), [&] {
        sift_down(next, number(0), number(kept));
        read_root();
      });
    };
    lead(read_root);
    team.sift(
        point_, [&](PointEmitter& emitter) { return beats_root(key_at(emitter)); },
        [&](Value* position) { lead([&] { offer(position); }); });
  }

  /// Puts `moving` at or below the empty `slot` of a heap of `size`, raising the children that follow it.
  void sift_down(Value* moving, Value* slot, Value* size) {
    const Variable hole(builder_, slot);
    emit_repeat(builder_, [&] {
      Value* parent = hole.get();
      Value* left = builder_.CreateAdd(builder_.CreateShl(parent, 1), number(1));
      const Variable moved(builder_, builder_.getFalse());
      emit_if(builder_, builder_.CreateICmpSLT(left, size), [&] {
        Value* next = builder_.CreateAdd(left, number(1));
        Value* first = get(left);
        Value* second = get(builder_.CreateSelect(builder_.CreateICmpSLT(next, size), next, left));
        // Which child it is cannot be predicted, so that is arithmetic and not a branch.
        Value* is_second = builder_.CreateZExt(builder_.CreateICmpSLT(first, second), left->getType());
        Value* child = builder_.CreateBinaryIntrinsic(llvm::Intrinsic::smax, first, second);
        emit_if(builder_, builder_.CreateICmpSLT(moving, child), [&] {
          set(parent, child);
          hole.set(builder_.CreateAdd(left, is_second));
          moved.set(builder_.getTrue());
        });
      });
      return moved.get();
    });
    set(hole.get(), moving);
  }

  TileContext& context_;
  llvm::IRBuilderBase& builder_;
  const Stage& stage_;
  const LineAxes& line_;
  Point point_;
  bool is_packed_;
  llvm::IntegerType* half_;  ///< Of a term.
};

}  // namespace

Value* sort_key(llvm::IRBuilderBase& builder, Value* x, DType dtype) {
  if (!is_float(dtype)) return emit_convert(builder, x, dtype, dtype == DType::i64 ? dtype : DType::i32);
  const unsigned bits = x->getType()->getScalarSizeInBits();
  Value* largest = llvm::ConstantInt::get(x->getType()->getWithNewType(builder.getIntNTy(bits)),
                                          llvm::APInt::getSignedMaxValue(bits));
  Value* signed_bits = builder.CreateBitCast(x, largest->getType());
  Value* magnitude = builder.CreateAnd(signed_bits, largest);
  Value* key =
      builder.CreateSelect(builder.CreateIsNeg(signed_bits), builder.CreateNeg(magnitude), magnitude);
  return builder.CreateSelect(builder.CreateFCmpUNO(x, x), largest, key);
}

void for_each_bit(llvm::IRBuilderBase& builder, Value* bits, Value* first, const Team::Visit& visit) {
  emit_if(builder, builder.CreateIsNotNull(bits), [&] {
    const Variable left(builder, bits);
    emit_repeat(builder, [&] {
      Value* set = left.get();
      Value* place = builder.CreateBinaryIntrinsic(llvm::Intrinsic::cttz, set, builder.getTrue());
      visit(builder.CreateAdd(first, builder.CreateZExt(place, first->getType())));
      left.set(builder.CreateAnd(set, builder.CreateSub(set, llvm::ConstantInt::get(set->getType(), 1))));
      return builder.CreateIsNotNull(left.get());
    });
  });
}

void for_each_owned_term(TileContext& context, const Stage& scatter, Team& team, Point& point, int64_t extent,
                         const std::function<void()>& body, int64_t shares, Value* share) {
  llvm::IRBuilderBase& builder = context.builder;
  const LineAxes& line = *scatter.line();
  const auto destination = [&](PointEmitter& emitter) {
    Value* position = emitter.value(scatter.as<Scatter>()->destination);
    const int64_t grid_axis = scatter.axes[line.line_axis].grid_axis;
    if (grid_axis == kNone) return position;
    return builder.CreateSub(position, in_lanes_of(builder, position, context.origins[grid_axis]));
  };
  const auto is_owned = [&](PointEmitter& emitter) {
    Value* position = destination(emitter);
    const auto number = [&](int64_t value) { return llvm::ConstantInt::get(position->getType(), value); };
    Value* in_tile = builder.CreateICmpULT(position, number(extent));
    if (shares == 1) return in_tile;
    return builder.CreateAnd(in_tile,
                             builder.CreateICmpEQ(builder.CreateURem(position, number(shares)), share));
  };
  team.sift(point, is_owned, [&](Value* term) {
    point[line.term_axis] = {term};
    PointEmitter emitter(context, scatter, point);
    point[line.line_axis] = {destination(emitter)};
    body();
    point[line.term_axis] = point[line.line_axis] = {};
  });
}

void emit_update(TileContext& context, const Stage& scatter, const Point& point, Lanes lanes) {
  const Store& store = scatter.stores[0];
  PointEmitter emitter(context, scatter, point, lanes);
  Value* value = emitter.value(store.value);
  if (store.combine != nullptr) {
    value = emit_combine(context.builder, *store.combine, store.value->dtype,
                         stored_value(context, emitter, store), value);
  }
  emitter.store(store, value);
}

void emit_sort(TileContext& context, const Stage& sort, Team& team, const Point& point) {
  HeapSort(context, sort, point).emit(team);
}

}  // namespace gradplan::codegen

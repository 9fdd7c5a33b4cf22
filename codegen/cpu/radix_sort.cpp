#include "codegen/cpu/radix_sort.h"

#include <llvm/IR/IRBuilder.h>

#include "codegen/kernel/scatter_sort.h"
#include "codegen/llvm/scatter_sort_emitter.h"

namespace gradplan::codegen::cpu {
namespace {

using llvm::Value;

// A shorter line is in order before the counts of its digits have been summed.
constexpr int64_t kMinTerms = 48;
constexpr int64_t kMinTermsForWideDigits = 1 << 12;
constexpr int64_t kMaxScratchTerms = 1 << 14;
constexpr int64_t kWordBits = 32;

/// An item is 32 bits of a term's key above its position. Each digit, from the lowest, moves the items from
/// one half of the room to the other, and keeps the order of equal ones. A 64-bit key is sorted by one word
/// and then by the other.
class RadixSort {
 public:
  RadixSort(TileContext& context, const Stage& stage, const Point& point)
      : context_(context),
        builder_(context.builder),
        stage_(stage),
        line_(*stage.line()),
        point_(point),
        terms_(stage.axes[line_.term_axis].extent),
        digit_bits_(terms_ < kMinTermsForWideDigits ? 8 : 11),
        items_(builder_,
               at(line_.term_axis, number(0)).pointer(stage.stores[1].buffer, stage.stores[1].indices)),
        spare_(builder_, item(items_.get(), number(terms_))) {
    llvm::BasicBlock& entry = builder_.GetInsertBlock()->getParent()->getEntryBlock();
    counts_ = llvm::IRBuilder<>(&entry, entry.begin())
                  .CreateAlloca(llvm::ArrayType::get(builder_.getInt32Ty(), digits()));
  }

  void emit() {
    const int64_t words = byte_size(stage_.stores[0].value->dtype) > 4 ? 2 : 1;
    count(words, [&](Value* word) {
      Value* items = items_.get();
      if (words > 1) {
        emit_if(builder_, builder_.CreateIsNull(word), [&] {
          count(terms_, [&](Value* place) { builder_.CreateStore(place, item(items, place)); });
        });
      }
      count(terms_, [&](Value* place) {
        Value* position = words > 1 ? position_of(load(items, place)) : place;
        builder_.CreateStore(builder_.CreateOr(word_of_key(position, word), position), item(items, place));
      });
      emit_loop(builder_, number(kWordBits), number(2 * kWordBits), digit_bits_,
                [&](Value* shift) { sort_by_digit(shift); });
    });
    Value* items = items_.get();
    count(stage_.axes[line_.line_axis].extent, [&](Value* place) {
      at(line_.line_axis, place).store(stage_.stores[0], position_of(load(items, place)));
    });
  }

 private:
  int64_t digits() const { return int64_t{1} << digit_bits_; }
  Value* number(int64_t value) { return builder_.getInt64(value); }
  void count(int64_t end, const std::function<void(Value*)>& body) {
    emit_loop(builder_, number(0), number(end), 1, body);
  }

  PointEmitter at(int64_t axis, Value* position) {
    Point point = point_;
    point[axis] = {position};
    return {context_, stage_, std::move(point)};
  }

  Value* item(Value* items, Value* place) { return builder_.CreateGEP(builder_.getInt64Ty(), items, place); }
  Value* load(Value* items, Value* place) {
    return builder_.CreateLoad(builder_.getInt64Ty(), item(items, place));
  }
  Value* position_of(Value* item) { return builder_.CreateAnd(item, UINT32_MAX); }
  Value* counter(Value* digit) { return builder_.CreateGEP(builder_.getInt32Ty(), counts_, digit); }
  Value* count_of(Value* digit) { return builder_.CreateLoad(builder_.getInt32Ty(), counter(digit)); }

  /// In the upper half of an i64, and ordered as an unsigned number.
  Value* word_of_key(Value* position, Value* word) {
    const Expr* value = stage_.stores[0].value;
    Value* key = sort_key(builder_, at(line_.term_axis, position).value(value), value->dtype);
    key = builder_.CreateXor(key, llvm::APInt::getSignMask(key->getType()->getIntegerBitWidth()));
    if (stage_.as<Sort>()->is_descending) key = builder_.CreateNot(key);
    key = builder_.CreateZExt(key, builder_.getInt64Ty());
    return builder_.CreateShl(builder_.CreateLShr(key, builder_.CreateMul(word, number(kWordBits))),
                              kWordBits);
  }

  /// Gives the digit's count, and adds one to it.
  Value* take_turn(Value* digit) {
    Value* turn = count_of(digit);
    builder_.CreateStore(builder_.CreateAdd(turn, builder_.getInt32(1)), counter(digit));
    return builder_.CreateZExt(turn, builder_.getInt64Ty());
  }

  void sort_by_digit(Value* shift) {
    Value* from = items_.get();
    Value* to = spare_.get();
    const auto digit_of = [&](Value* item) {
      return builder_.CreateAnd(builder_.CreateLShr(item, shift), digits() - 1);
    };
    count(digits(), [&](Value* digit) { builder_.CreateStore(builder_.getInt32(0), counter(digit)); });
    count(terms_, [&](Value* place) { take_turn(digit_of(load(from, place))); });
    Value* differ =
        builder_.CreateICmpNE(count_of(digit_of(load(from, number(0)))), builder_.getInt32(terms_));
    emit_if(builder_, differ, [&] {
      const Variable start(builder_, builder_.getInt32(0));
      count(digits(), [&](Value* digit) {
        Value* next = builder_.CreateAdd(start.get(), count_of(digit));
        builder_.CreateStore(start.get(), counter(digit));
        start.set(next);
      });
      count(terms_, [&](Value* place) {
        Value* moved = load(from, place);
        builder_.CreateStore(moved, item(to, take_turn(digit_of(moved))));
      });
      items_.set(to);
      spare_.set(from);
    });
  }

  TileContext& context_;
  llvm::IRBuilderBase& builder_;
  const Stage& stage_;
  const LineAxes& line_;
  const Point& point_;
  int64_t terms_;
  int64_t digit_bits_;
  Variable items_;
  Variable spare_;
  Value* counts_ = nullptr;
};

}  // namespace

void add_room_for_radix_sorts(Program& program, Kernel& kernel) {
  for (Stage& stage : kernel.stages) {
    if (!stage.is<Sort>() || mostly_sifts(stage)) continue;
    const LineAxes line = *stage.line();
    const int64_t terms = stage.axes[line.term_axis].extent;
    if (terms < kMinTerms || terms > INT32_MAX) continue;
    // Scratch serves one line after another, but every thread has its own.
    const bool is_scratch = terms <= kMaxScratchTerms;
    Shape shape;
    Indices at;
    for (int64_t axis = 0; axis < std::ssize(stage.axes) && !is_scratch; ++axis) {
      if (axis == line.term_axis || axis == line.line_axis) continue;
      shape.push_back(stage.axes[axis].extent);
      at.push_back(program.pool.axis(axis, shape.back()));
    }
    shape.push_back(2 * terms);
    at.push_back(program.pool.axis(line.term_axis, terms) * 2);
    const BufferId room = program.add_temporary(program.buffers[stage.stores[0].buffer].name + ".room",
                                                {DType::i64, shape}, stage.origin);
    program.buffers[room].is_scratch = is_scratch;
    stage.stores.push_back({room, at, program.pool.zero(DType::i64)});
  }
}

void emit_radix_sort(TileContext& context, const Stage& sort, const Point& point) {
  RadixSort(context, sort, point).emit();
}

}  // namespace gradplan::codegen::cpu

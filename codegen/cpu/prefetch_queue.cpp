#include "codegen/cpu/prefetch_queue.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "codegen/kernel/loops.h"
#include "codegen/llvm/point_emitter.h"

namespace gradplan::codegen::cpu {
namespace {

using llvm::Value;

// A smaller contraction is over before the queue has gained what it costs to compile.
constexpr int64_t kMinProducts = 1 << 26;
// More lines than one for so many vectors' products would not arrive in time, and hold up the others.
constexpr int64_t kProductsPerLine = 16;
// A smaller buffer stays in cache.
constexpr int64_t kMinBufferBytes = 32 << 10;
// The addresses that one store writes, and the most that one request() asks for.
constexpr int64_t kBatch = 8;

/// Equal runs of cache lines, in up to two nested loops.
struct Box {
  struct Repeat {
    int64_t stride = 0;  ///< In bytes.
    int64_t count = 1;
    auto operator<=>(const Repeat&) const = default;
  };

  const Stage* stage = nullptr;
  Access access{};
  Index address;
  int64_t offset = 0;  ///< In bytes, from the element of the stage's first point.
  int64_t run = 0;     ///< In bytes.
  std::vector<Repeat> repeats;
  bool is_of_next_step = false;  ///< Or else of what follows this tile's last step.

  int64_t lines_per_run() const { return ceil_div(run, kCacheLineBytes); }
  int64_t lines() const { return lines_per_run() * repeats[0].count * repeats[1].count; }
};

/// Whether the address is known before its stage runs. A loop's counter is the only load that it may have.
bool is_predictable(const Program& program, const Index& address) {
  const auto is_counter = [&](const Expr* value) {
    return value->kind == Expr::Kind::load && value->indices.empty() &&
           !program.buffers[value->number].is_scratch;
  };
  return std::ranges::all_of(address.terms, [&](const Index::Term& term) {
    return term.atom->kind == Expr::Kind::axis || term.atom->kind == Expr::Kind::origin ||
           (term.atom->kind == Expr::Kind::bounded && is_counter(term.atom->operands[0]));
  });
}

/// What an access touches in a full step, or nothing if that is not known.
std::vector<Box> boxes_of(TileContext& context, const Stage& stage, const Access& access) {
  const Buffer& buffer = context.program.buffers[access.buffer];
  const int64_t size = byte_size(buffer.type.dtype);
  Box box{&stage, access, context.program.address(access.buffer, *access.indices), 0, size};
  if (buffer.is_scratch || buffer.bytes() < kMinBufferBytes || !is_predictable(context.program, box.address))
    return {};
  const ir::Ints extents = step_extents(context.kernel, stage);
  std::vector<Box::Repeat> repeats;
  for (int64_t axis = 0; axis < std::ssize(extents); ++axis) {
    const int64_t stride = stride_along(box.address, axis).value_or(0) * size;
    box.offset += std::min<int64_t>(stride, 0) * (extents[axis] - 1);
    if (stride != 0 && extents[axis] > 1) repeats.push_back({std::abs(stride), extents[axis]});
  }
  std::ranges::sort(repeats);
  for (const auto& [stride, count] : repeats) {
    Box::Repeat* last = box.repeats.empty() ? nullptr : &box.repeats.back();
    if (last == nullptr && stride < box.run + kCacheLineBytes) {
      box.run += stride * (count - 1);
    } else if (last != nullptr && stride % last->stride == 0 && stride / last->stride <= last->count) {
      last->count += stride / last->stride * (count - 1);
    } else {
      box.repeats.push_back({stride, count});
    }
  }
  constexpr int64_t kMaxCopies = 8;
  box.repeats.resize(std::max<size_t>(box.repeats.size(), 3));
  const Box::Repeat outermost = box.repeats.back();
  if (box.repeats.size() > 3 || outermost.count > kMaxCopies) return {};
  std::vector<Box> boxes(outermost.count, box);
  for (int64_t i = 0; i < outermost.count; ++i) boxes[i].offset += i * outermost.stride;
  return boxes;
}

/// The boxes in the order of their use, as far as they have at most `room` lines.
std::vector<Box> upcoming_boxes(TileContext& context, const Stage& contraction, int64_t room) {
  std::vector<Box> boxes;
  const auto add = [&](const Stage& stage, bool is_of_next_step) {
    for (const Access& access : accesses(stage)) {
      for (Box& box : boxes_of(context, stage, access)) {
        box.is_of_next_step = is_of_next_step;
        const auto is_same = [&](const Box& other) {
          return other.access.buffer == access.buffer && other.address == box.address &&
                 other.offset == box.offset && other.is_of_next_step == is_of_next_step;
        };
        if (box.lines() > room || std::ranges::any_of(boxes, is_same)) continue;
        room -= box.lines();
        boxes.push_back(std::move(box));
      }
    }
  };
  const std::span<const Stage> stages = context.kernel.stages;
  const size_t own = &contraction - stages.data();
  for (const Stage& stage : stages.subspan(own + 1)) {
    if (stage.is<LoopNest>()) add(stage, false);
  }
  for (const Stage& stage : stages.first(own)) add(stage, true);
  return boxes;
}

struct NextStep {
  std::vector<Value*> origins;
  Value* is_in_next_tile = nullptr;
};

NextStep next_step(TileContext& context) {
  llvm::IRBuilderBase& builder = context.builder;
  const std::vector<GridAxis>& grid = context.kernel.grid;
  NextStep next{context.origins};
  Value* carry = builder.getTrue();
  const auto advance = [&](size_t axis, int64_t distance, Value* start, Value* end) {
    Value* moved = builder.CreateAdd(next.origins[axis], builder.getInt64(distance));
    Value* wraps = builder.CreateICmpSGE(moved, end);
    next.origins[axis] =
        builder.CreateSelect(carry, builder.CreateSelect(wraps, start, moved), next.origins[axis]);
    carry = builder.CreateAnd(carry, wraps);
  };
  for (size_t i = grid.size(); i-- > 0;) {
    if (grid[i].step == grid[i].tile) continue;
    Value* tile = builder.getInt64(grid[i].tile);
    Value* start = builder.CreateMul(builder.CreateUDiv(context.origins[i], tile), tile);
    advance(i, grid[i].step, start,
            builder.CreateBinaryIntrinsic(llvm::Intrinsic::umin, builder.CreateAdd(start, tile),
                                          builder.getInt64(grid[i].extent)));
  }
  next.is_in_next_tile = carry;
  for (size_t i = grid.size(); i-- > 0;) {
    if (grid[i].tiles() > 1) advance(i, grid[i].tile, builder.getInt64(0), builder.getInt64(grid[i].extent));
  }
  return next;
}

Value* stack_array(llvm::IRBuilderBase& builder, int64_t words) {
  llvm::BasicBlock& entry = builder.GetInsertBlock()->getParent()->getEntryBlock();
  return llvm::IRBuilder<>(&entry, entry.begin())
      .CreateAlloca(llvm::ArrayType::get(builder.getInt64Ty(), words));
}

/// For each box, its first address, or 0 if this step has no need of it.
Value* emit_corners(TileContext& context, std::span<const Box> boxes) {
  llvm::IRBuilderBase& builder = context.builder;
  const NextStep next = next_step(context);
  TileContext ahead = context;
  ahead.origins = next.origins;
  Value* corners = stack_array(builder, std::ssize(boxes));
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Box& box = boxes[i];
    const auto corner_in = [&](TileContext& step) {
      PointEmitter first(step, *box.stage, Point(box.stage->axes.size()));
      Value* address =
          builder.CreatePtrToInt(first.pointer(box.access.buffer, *box.access.indices), builder.getInt64Ty());
      return builder.CreateAdd(address, builder.getInt64(box.offset));
    };
    Value* present = corner_in(context);
    Value* corner = box.is_of_next_step ? corner_in(ahead) : present;
    Value* is_needed = box.is_of_next_step ? builder.CreateICmpNE(corner, present) : next.is_in_next_tile;
    builder.CreateStore(builder.CreateSelect(is_needed, corner, builder.getInt64(0)),
                        builder.CreateConstGEP1_64(builder.getInt64Ty(), corners, i));
  }
  return corners;
}

/// Writes the addresses of a batch of lines from `first` on, of which `count` stay in the queue.
void push(llvm::IRBuilderBase& builder, const Variable& end, Value* first, Value* count) {
  std::array<uint64_t, kBatch> offsets{};
  for (size_t i = 0; i < offsets.size(); ++i) offsets.at(i) = i * kCacheLineBytes;
  Value* addresses = builder.CreateAdd(builder.CreateVectorSplat(kBatch, first),
                                       llvm::ConstantDataVector::get(builder.getContext(), offsets));
  builder.CreateAlignedStore(addresses, end.get(), llvm::Align(sizeof(int64_t)));
  end.set(builder.CreateGEP(builder.getInt64Ty(), end.get(), count));
}

/// One loop nest serves all of the boxes, from a table of their shapes.
void push_boxes(llvm::IRBuilderBase& builder, const Variable& end, std::span<const Box> boxes,
                Value* corners) {
  std::vector<uint64_t> shapes;
  for (const Box& box : boxes) {
    for (const int64_t number : {box.repeats[1].count, box.repeats[1].stride, box.repeats[0].count,
                                 box.repeats[0].stride, box.lines_per_run()})
      shapes.push_back(number);
  }
  llvm::Constant* numbers = llvm::ConstantDataArray::get(builder.getContext(), shapes);
  auto* table = new llvm::GlobalVariable(*builder.GetInsertBlock()->getModule(), numbers->getType(), true,
                                         llvm::GlobalValue::PrivateLinkage, numbers);
  llvm::Type* word = builder.getInt64Ty();
  Value* zero = builder.getInt64(0);
  emit_loop(builder, zero, builder.getInt64(boxes.size()), 1, [&](Value* box) {
    Value* corner = builder.CreateLoad(word, builder.CreateGEP(word, corners, box));
    Value* row = builder.CreateGEP(llvm::ArrayType::get(word, shapes.size() / boxes.size()), table, box);
    const auto field = [&](int i) {
      return builder.CreateLoad(word, builder.CreateConstGEP1_64(word, row, i));
    };
    const auto repeat = [&](Value* start, int count_field, const std::function<void(Value*)>& body) {
      emit_loop(builder, zero, field(count_field), 1, [&](Value* i) {
        body(builder.CreateAdd(start, builder.CreateMul(i, field(count_field + 1))));
      });
    };
    const auto push_run = [&](Value* start) {
      Value* lines = field(4);
      emit_loop(builder, zero, lines, kBatch, [&](Value* line) {
        push(builder, end,
             builder.CreateAdd(start, builder.CreateMul(line, builder.getInt64(kCacheLineBytes))),
             builder.CreateBinaryIntrinsic(llvm::Intrinsic::umin, builder.CreateSub(lines, line),
                                           builder.getInt64(kBatch)));
      });
    };
    emit_if(builder, builder.CreateIsNotNull(corner),
            [&] { repeat(corner, 0, [&](Value* plane) { repeat(plane, 2, push_run); }); });
  });
}

}  // namespace

PrefetchQueue::PrefetchQueue(TileContext& context, const Stage& contraction, const Machine& machine)
    : builder_(context.builder) {
  if (contraction.points() < kMinProducts) return;
  const int64_t products = element_count(step_extents(context.kernel, contraction));
  const int64_t room = std::min(products / contraction.register_tile()->lanes / kProductsPerLine,
                                machine.l2_bytes / 2 / kCacheLineBytes);
  const std::vector<Box> boxes = upcoming_boxes(context, contraction, room);
  if (boxes.empty()) return;
  int64_t lines = 0;
  for (const Box& box : boxes) lines += box.lines();
  lines_per_product_ = static_cast<double>(lines) / static_cast<double>(products);

  Value* queue = stack_array(builder_, lines + kBatch);
  const Variable end(builder_, queue);
  push_boxes(builder_, end, boxes, emit_corners(context, boxes));
  // An empty queue keeps asking for its last batch, which is its own first lines.
  push(builder_, end, builder_.CreatePtrToInt(queue, builder_.getInt64Ty()), builder_.getInt64(0));
  end_ = end.get();
  next_.emplace(builder_, queue);
}

void PrefetchQueue::request(int64_t products) const {
  if (!next_) return;
  const int64_t count =
      std::min(kBatch, static_cast<int64_t>(std::ceil(lines_per_product_ * static_cast<double>(products))));
  llvm::Type* pointer = builder_.getPtrTy();
  for (int64_t i = 0; i < count; ++i)
    emit_prefetch(builder_,
                  builder_.CreateLoad(pointer, builder_.CreateConstGEP1_64(pointer, next_->get(), i)));
  Value* moved = builder_.CreateConstGEP1_64(pointer, next_->get(), count);
  next_->set(builder_.CreateSelect(builder_.CreateICmpULT(moved, end_), moved, end_));
}

void emit_prefetch(llvm::IRBuilderBase& builder, Value* address) {
  builder.CreateIntrinsic(llvm::Intrinsic::prefetch, {builder.getPtrTy()},
                          {address, builder.getInt32(0), builder.getInt32(2), builder.getInt32(1)});
}

}  // namespace gradplan::codegen::cpu

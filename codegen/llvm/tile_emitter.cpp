#include "codegen/llvm/tile_emitter.h"

#include <llvm/IR/IRBuilder.h>

#include "codegen/kernel/loops.h"

namespace gradplan::codegen {
namespace {

using llvm::BasicBlock;
using llvm::Value;

BasicBlock* new_block(llvm::IRBuilderBase& builder, const char* name) {
  return BasicBlock::Create(builder.getContext(), name, builder.GetInsertBlock()->getParent());
}

/// Branches on whether each grid axis, from the stage's axis `first` on, is at its short last step.
void emit_edges(TileContext& context, const Stage& stage, ir::Ints extents, size_t first,
                const std::function<void(const ir::Ints&)>& emit) {
  for (size_t i = first; i < extents.size(); ++i) {
    const Axis& axis = stage.axes[i];
    const int64_t rest = axis.extent % extents[i];
    if (rest == 0) continue;
    const auto emit_rest = [&] { emit_edges(context, stage, extents, i + 1, emit); };
    emit_if(context.builder, context.builder.CreateNot(is_short_step(context, axis.grid_axis)), emit_rest,
            [&] {
              extents[i] = rest;
              emit_rest();
            });
    return;
  }
  emit(extents);
}

/// Whether each step along the grid axis starts sums of its own.
bool has_own_results(const Kernel& kernel, int64_t grid_axis) {
  const Stage& last = kernel.stages[kernel.looped_stages - 1];
  const int64_t axis = last.axis_on(grid_axis);
  return last.register_tile() != nullptr && axis != kNone && !last.axes[axis].reduced;
}

/// Opens the counted loops of the grid axes from `first` on.
void emit_steps(TileContext& context, size_t first, const std::function<void()>& body) {
  llvm::IRBuilderBase& builder = context.builder;
  for (size_t i = first; i < context.kernel.grid.size(); ++i) {
    const GridAxis& axis = context.kernel.grid[i];
    if (axis.step == axis.tile) continue;
    Value* start = context.origins[i];
    Value* end = builder.CreateBinaryIntrinsic(llvm::Intrinsic::umin,
                                               builder.CreateAdd(start, builder.getInt64(axis.tile)),
                                               builder.getInt64(axis.extent));
    emit_loop(builder, start, end, axis.step, [&](Value* origin) {
      context.origins[i] = origin;
      if (!has_own_results(context.kernel, static_cast<int64_t>(i)))
        context.is_first_step = builder.CreateAnd(context.is_first_step, builder.CreateICmpEQ(origin, start));
      emit_steps(context, i + 1, body);
    });
    context.origins[i] = start;
    return;
  }
  body();
}

}  // namespace

void emit_tile(TileContext& context, Value* tile, const StageEmitter& emit_stage,
               const std::function<void()>& after_stage) {
  llvm::IRBuilderBase& builder = context.builder;
  const Kernel& kernel = context.kernel;
  context.origins.resize(kernel.grid.size());
  for (size_t i = kernel.grid.size(); i-- > 0;) {
    const GridAxis& axis = kernel.grid[i];
    Value* count = llvm::ConstantInt::get(tile->getType(), axis.tiles());
    Value* number = builder.CreateZExt(builder.CreateURem(tile, count), builder.getInt64Ty());
    context.origins[i] =
        axis.tiles() == 1 ? builder.getInt64(0) : builder.CreateNUWMul(number, builder.getInt64(axis.tile));
    tile = builder.CreateUDiv(tile, count);
  }
  // Stops at `end`, or at the mark that ends the loop that it is in.
  const std::function<int64_t(int64_t, int64_t)> emit_stages = [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      const Stage& stage = kernel.stages[i];
      if (stage.is<LoopMark>() && !stage.as<LoopMark>()->opens) break;
      if (stage.is<LoopMark>()) {
        emit_loop(builder, builder.getInt64(0), builder.getInt64(stage.as<LoopMark>()->trips), 1,
                  [&](Value*) { i = emit_stages(i + 1, end); });
        continue;
      }
      emit_stage(stage);
      if (after_stage && (i + 1 < std::ssize(kernel.stages) || i < kernel.looped_stages)) after_stage();
    }
    return i;
  };
  if (kernel.looped_stages > 0) {
    context.is_first_step = builder.getTrue();
    emit_steps(context, 0, [&] { emit_stages(0, kernel.looped_stages); });
    context.is_first_step = nullptr;
  }
  emit_stages(kernel.looped_stages, std::ssize(kernel.stages));
}

Value* is_short_step(TileContext& context, int64_t grid_axis) {
  const GridAxis& axis = context.kernel.grid[grid_axis];
  return context.builder.CreateICmpUGE(context.origins[grid_axis],
                                       context.builder.getInt64(axis.extent / axis.step * axis.step));
}

void for_each_edge(TileContext& context, const Stage& stage,
                   const std::function<void(const ir::Ints&)>& emit) {
  emit_edges(context, stage, step_extents(context.kernel, stage), 0, emit);
}

void emit_loop(llvm::IRBuilderBase& builder, Value* begin, Value* end, int64_t step,
               const std::function<void(Value*)>& body, bool may_be_empty) {
  if (may_be_empty) {
    emit_if(builder, builder.CreateICmpSLT(begin, end), [&] { emit_loop(builder, begin, end, step, body); });
    return;
  }
  BasicBlock* before = builder.GetInsertBlock();
  BasicBlock* head = new_block(builder, "loop");
  builder.CreateBr(head);
  builder.SetInsertPoint(head);
  llvm::PHINode* counter = builder.CreatePHI(begin->getType(), 2, "i");
  counter->addIncoming(begin, before);
  body(counter);
  Value* next = builder.CreateAdd(counter, llvm::ConstantInt::get(begin->getType(), step), "", true, true);
  counter->addIncoming(next, builder.GetInsertBlock());
  BasicBlock* after = new_block(builder, "done");
  builder.CreateCondBr(builder.CreateICmpSLT(next, end), head, after);
  builder.SetInsertPoint(after);
}

void emit_repeat(llvm::IRBuilderBase& builder, const std::function<Value*()>& body) {
  BasicBlock* head = new_block(builder, "repeat");
  builder.CreateBr(head);
  builder.SetInsertPoint(head);
  Value* again = body();
  BasicBlock* after = new_block(builder, "done");
  builder.CreateCondBr(again, head, after);
  builder.SetInsertPoint(after);
}

void emit_if(llvm::IRBuilderBase& builder, Value* condition, const std::function<void()>& then,
             const std::function<void()>& otherwise) {
  BasicBlock* then_block = new_block(builder, "then");
  BasicBlock* else_block = new_block(builder, "else");
  BasicBlock* after = BasicBlock::Create(builder.getContext(), "join");
  builder.CreateCondBr(condition, then_block, else_block);
  builder.SetInsertPoint(then_block);
  then();
  builder.CreateBr(after);
  else_block->moveAfter(builder.GetInsertBlock());
  builder.SetInsertPoint(else_block);
  if (otherwise) otherwise();
  builder.CreateBr(after);
  after->insertInto(else_block->getParent());
  builder.SetInsertPoint(after);
}

Variable::Variable(llvm::IRBuilderBase& builder, Value* initial) : builder_(&builder) {
  BasicBlock& entry = builder.GetInsertBlock()->getParent()->getEntryBlock();
  address_ = llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(initial->getType());
  set(initial);
}

Value* Variable::get() const {
  return builder_->CreateLoad(llvm::cast<llvm::AllocaInst>(address_)->getAllocatedType(), address_);
}

void Variable::set(Value* value) const { builder_->CreateStore(value, address_); }

}  // namespace gradplan::codegen

#include "codegen/cpu/emit.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/Module.h>

#include <algorithm>

#include "codegen/cpu/guarded_parts.h"
#include "codegen/cpu/stage_emitters.h"

namespace gradplan::codegen::cpu {
namespace {

using llvm::Value;

/// A function of `pointers` pointers and a range of tiles, with `builder` at its start.
llvm::Function* begin_function(llvm::IRBuilderBase& builder, size_t pointers, const std::string& name,
                               llvm::GlobalValue::LinkageTypes linkage, const Backend& backend,
                               llvm::Module& module) {
  std::vector<llvm::Type*> parameters(pointers, builder.getPtrTy());
  parameters.insert(parameters.end(), 2, builder.getInt64Ty());
  auto* function = llvm::Function::Create(llvm::FunctionType::get(builder.getVoidTy(), parameters, false),
                                          linkage, name, module);
  backend.prepare_function(*function);
  builder.SetInsertPoint(llvm::BasicBlock::Create(builder.getContext(), "entry", function));
  return function;
}

void emit_loop_nest(TileContext& context, const Stage& stage, const Machine& machine) {
  const auto emit = [&](const std::vector<Loop>& loops) {
    if (!emit_transposing(context, stage, loops, machine)) emit_vectorized(context, stage, loops, machine);
  };
  const auto loops_over = [&](const ir::Ints& extents) {
    return stage_loops(context.program, stage, extents);
  };
  // A loop of varying length cannot merge with the one around it. If that costs a merge, each edge of the
  // grid gets its own code instead.
  const std::vector<Loop> loops = step_loops(context.program, context.kernel, stage);
  if (loops.size() == loops_over(step_extents(context.kernel, stage)).size()) {
    emit(loops);
  } else {
    for_each_edge(context, stage, [&](const ir::Ints& extents) { emit(loops_over(extents)); });
  }
}

}  // namespace

void emit_kernel(Program& program, const Kernel& kernel, const std::string& name, const Machine& machine,
                 const Backend& backend, llvm::Module& module) {
  llvm::IRBuilder<> builder(module.getContext());
  const std::vector<plan::Argument> globals = arguments(program, kernel);
  const ScratchLayout scratch = scratch_layout(program, kernel);
  const size_t pointers = globals.size() + scratch.offsets.size();

  // Only a parameter can promise that it aliases nothing, so the tiles get a function of their own.
  llvm::Function* tiles =
      begin_function(builder, pointers, name + ".tiles", llvm::GlobalValue::InternalLinkage, backend, module);
  TileContext context{program, kernel, builder};
  for (size_t i = 0; i < pointers; ++i) {
    tiles->addParamAttr(i, llvm::Attribute::NoAlias);
    context.pointers[i < globals.size() ? globals[i].buffer : scratch.offsets[i - globals.size()].first] =
        tiles->getArg(i);
  }
  const auto emit_stage = [&](const Stage& stage) {
    if (stage.is<Contraction>()) {
      emit_contraction(context, stage, machine);
    } else if (stage.is<Scatter, Sort>()) {
      for_each_edge(context, stage,
                    [&](const ir::Ints& extents) { emit_scatter_or_sort(context, stage, extents, machine); });
    } else {
      for (const Stage& part : cut_into_parts(program, kernel, stage)) emit_loop_nest(context, part, machine);
    }
  };
  emit_loop(
      builder, tiles->getArg(pointers), tiles->getArg(pointers + 1), 1,
      [&](Value* tile) { emit_tile(context, tile, emit_stage); }, true);
  const auto streams = [](const Stage& stage) {
    return std::ranges::any_of(stage.stores, &Store::is_streamed);
  };
  // Other threads would not see such stores in order.
  if (std::ranges::any_of(kernel.stages, streams))
    builder.CreateIntrinsic(llvm::Intrinsic::x86_sse_sfence, {});
  builder.CreateRetVoid();

  llvm::Function* entry =
      begin_function(builder, 2, name, llvm::GlobalValue::ExternalLinkage, backend, module);
  std::vector<Value*> values;
  values.reserve(pointers + 2);
  for (size_t i = 0; i < globals.size(); ++i) {
    values.push_back(builder.CreateLoad(builder.getPtrTy(),
                                        builder.CreateConstGEP1_64(builder.getPtrTy(), entry->getArg(0), i)));
  }
  for (const auto& place : scratch.offsets)
    values.push_back(builder.CreateConstGEP1_64(builder.getInt8Ty(), entry->getArg(1), place.second));
  values.insert(values.end(), {entry->getArg(2), entry->getArg(3)});
  builder.CreateCall(tiles, values);
  builder.CreateRetVoid();
}

}  // namespace gradplan::codegen::cpu

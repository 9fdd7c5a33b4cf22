#include "codegen/cuda/emit.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include "codegen/cuda/emit_walk.h"
#include "codegen/cuda/schedule.h"
#include "codegen/cuda/threads.h"
#include "codegen/emit/point_emitter.h"
#include "codegen/emit/scalar_ops.h"
#include "codegen/kernel/loops.h"
#include "codegen/kernel/walk.h"
#include "ir/ops.h"

namespace gradplan::codegen::cuda {
namespace {

using llvm::Value;

constexpr unsigned kGlobalSpace = 1;
constexpr unsigned kSharedSpace = 3;

/// A stage's results are dealt out to the block's threads, or to its warps.
class BlockStage {
 public:
  BlockStage(TileContext& context, const Stage& stage, const ir::Ints& extents, int64_t threads)
      : context_(context),
        builder_(context.builder),
        stage_(stage),
        point_(stage.axes.size()),
        threads_(threads),
        team_(reduces_by_warp(context.program, context.kernel, stage) ? kWarpThreads : 1) {
    for (const Loop& loop : stage_loops(context.program, stage, extents))
      (loop.reduced ? reduced_ : parallel_).push_back(loop);
    for (const Store& store : stage.stores) {
      if (store.combine != nullptr) reductions_.push_back(&store);
    }
  }

  void emit() {
    Value* thread = thread_number(builder_);
    Value* lane = builder_.CreateURem(thread, builder_.getInt64(team_));
    share_out(builder_, parallel_, point_, builder_.CreateUDiv(thread, builder_.getInt64(team_)),
              threads_ / team_, [&] {
                for (const Store* store : reductions_) {
                  sums_.emplace_back(
                      builder_, emit_identity(builder_.getContext(), *store->combine, store->value->dtype));
                }
                if (team_ == 1) {
                  nest(reduced_);
                  store_results();
                  return;
                }
                share_out(builder_, reduced_, point_, lane, team_, [&] { emit_point(); });
                for (size_t i = 0; i < sums_.size(); ++i) {
                  for (int64_t distance = team_ / 2; distance > 0; distance /= 2)
                    accumulate(i, exchange(builder_, sums_[i].get(), distance));
                }
                emit_if(builder_, builder_.CreateIsNull(lane), [&] { store_results(); });
              });
  }

 private:
  void nest(std::span<const Loop> loops) {
    if (loops.empty()) {
      emit_point();
      return;
    }
    emit_loop(builder_, builder_.getInt64(0), builder_.getInt64(loops[0].extent), 1, [&](Value* position) {
      point_[loops[0].axis] = {position};
      nest(loops.subspan(1));
    });
  }

  void emit_point() {
    PointEmitter emitter(context_, stage_, point_);
    if (stage_.is_contraction) {
      const std::vector<const Expr*>& operands = stage_.stores[0].value->operands;
      Value* left = emitter.value(operands[0]);
      Value* right = emitter.value(operands[1]);
      sums_[0].set(builder_.CreateFMA(left, right, sums_[0].get()));
      return;
    }
    const std::vector<Value*> terms = emitter.run();
    for (size_t i = 0; i < terms.size(); ++i) accumulate(i, terms[i]);
  }

  void accumulate(size_t i, Value* term) {
    sums_[i].set(
        emit_combine(builder_, *reductions_[i]->combine, reductions_[i]->value->dtype, sums_[i].get(), term));
  }

  void store_results() {
    PointEmitter emitter(context_, stage_, point_);
    for (size_t i = 0; i < sums_.size(); ++i) emitter.store(*reductions_[i], sums_[i].get());
  }

  TileContext& context_;
  llvm::IRBuilderBase& builder_;
  const Stage& stage_;
  Point point_;
  int64_t threads_;
  int64_t team_;  ///< The threads that share one result.
  std::vector<Loop> parallel_;
  std::vector<Loop> reduced_;
  std::vector<const Store*> reductions_;
  std::vector<Variable> sums_;
};

Value* shared_memory(llvm::Module& module) {
  constexpr const char* kName = "scratch";
  if (llvm::GlobalVariable* known = module.getNamedGlobal(kName)) return known;
  auto* type = llvm::ArrayType::get(llvm::Type::getInt8Ty(module.getContext()), 0);
  auto* memory = new llvm::GlobalVariable(module, type, false, llvm::GlobalValue::ExternalLinkage, nullptr,
                                          kName, nullptr, llvm::GlobalValue::NotThreadLocal, kSharedSpace);
  memory->setAlignment(llvm::Align(16));
  return memory;
}

}  // namespace

void emit_kernel(Program& program, const Kernel& kernel, const std::string& name, const Backend& backend,
                 llvm::Module& module) {
  llvm::IRBuilder<> builder(module.getContext());
  const std::vector<plan::Argument> globals = arguments(program, kernel);
  const std::vector<llvm::Type*> parameters(globals.size(), builder.getPtrTy(kGlobalSpace));
  auto* function = llvm::Function::Create(llvm::FunctionType::get(builder.getVoidTy(), parameters, false),
                                          llvm::GlobalValue::ExternalLinkage, name, module);
  const int64_t threads = block_threads(program, kernel);
  backend.prepare_function(*function);
  function->setCallingConv(llvm::CallingConv::PTX_Kernel);
  function->addFnAttr("nvvm.reqntid", std::to_string(threads));
  builder.SetInsertPoint(llvm::BasicBlock::Create(builder.getContext(), "entry", function));

  TileContext context{program, kernel, builder};
  for (size_t i = 0; i < globals.size(); ++i) {
    // `noalias` would let LLVM move an access across the barrier that orders it with another thread's.
    if (globals[i].access == plan::Access::read) {
      function->addParamAttr(i, llvm::Attribute::NoAlias);
      function->addParamAttr(i, llvm::Attribute::ReadOnly);
    }
    context.pointers.emplace(globals[i].buffer, function->getArg(i));
  }
  for (const auto& [buffer, offset] : scratch_layout(program, kernel).offsets) {
    context.pointers[buffer] = builder.CreateConstGEP1_64(builder.getInt8Ty(), shared_memory(module), offset);
  }
  emit_tile(
      context, block_number(builder),
      [&](const Stage& stage, const ir::Ints& extents) {
        if (const std::optional<Stage> start = initial_stage(program, stage)) {
          BlockStage(context, *start, extents_of_results(stage, extents), threads).emit();
          synchronize_block(builder);
        }
        stage.walk ? emit_walk(context, stage, extents, threads)
                   : BlockStage(context, stage, extents, threads).emit();
      },
      [&] { synchronize_block(builder); });
  builder.CreateRetVoid();
}

std::string arguments_comment(const Program& program, const Kernel& kernel, const std::string& name) {
  std::string comment = "// gradplan.arguments " + name;
  for (const plan::Argument& argument : arguments(program, kernel)) {
    comment += fmt::format(" {}{}:{}", argument.access != plan::Access::write ? "r" : "",
                           argument.access != plan::Access::read ? "w" : "",
                           program.buffers[argument.buffer].bytes());
  }
  return comment + "\n";
}

}  // namespace gradplan::codegen::cuda

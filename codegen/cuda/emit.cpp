#include "codegen/cuda/emit.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include <numeric>

#include "codegen/cuda/emitters.h"
#include "codegen/cuda/machine.h"
#include "codegen/kernel/identity.h"
#include "codegen/kernel/scatter_sort.h"

namespace gradplan::codegen::cuda {
namespace {

using llvm::Value;

constexpr unsigned kGlobalSpace = 1;
constexpr unsigned kSharedSpace = 3;

Value* shared_memory(llvm::Module& module) {
  constexpr const char* kName = "scratch";
  if (llvm::GlobalVariable* known = module.getNamedGlobal(kName)) return known;
  auto* type = llvm::ArrayType::get(llvm::Type::getInt8Ty(module.getContext()), 0);
  auto* memory = new llvm::GlobalVariable(module, type, false, llvm::GlobalValue::ExternalLinkage, nullptr,
                                          kName, nullptr, llvm::GlobalValue::NotThreadLocal, kSharedSpace);
  memory->setAlignment(llvm::Align(128));
  return memory;
}

void emit_stage(TileContext& context, const Block& block, const Stage& stage) {
  if (stage.is<Attention>()) {
    emit_attention(context, block, stage);
  } else if (stage.is<Contraction>()) {
    emit_product(context, block, stage);
  } else if (stage.is<LoopNest>() || has_runs(stage)) {
    for_each_edge(context, stage,
                  [&](const ir::Ints& extents) { emit_points(context, block, stage, extents); });
  } else {
    for_each_edge(context, stage, [&](const ir::Ints& extents) {
      if (const std::optional<Stage> start = initial_stage(context.program, stage)) {
        emit_points(context, block, *start, extents_of_results(stage, extents));
        synchronize_block(context.builder);
      }
      emit_scatter_or_sort(context, block, stage, extents);
    });
  }
}

/// Emits the tile with the i32 number `tile`.
void emit_part(TileContext context, int64_t threads, Value* tile) {
  llvm::IRBuilderBase& builder = context.builder;
  Value* shared = shared_memory(*builder.GetInsertBlock()->getModule());
  const ScratchLayout scratch = scratch_layout(context.program, context.kernel);
  for (const auto& [buffer, offset] : scratch.offsets)
    context.pointers[buffer] = builder.CreatePtrAdd(shared, builder.getInt64(offset));
  const Block block{threads, shared, builder.CreatePtrAdd(shared, builder.getInt64(scratch.bytes))};
  emit_tile(
      context, tile, [&](const Stage& stage) { emit_stage(context, block, stage); },
      [&] { synchronize_block(builder); });
}

/// Finds by halving which of `items` has the i32 `tile`, and visits it with the tile's number within it.
template <class Item>
void emit_choice(llvm::IRBuilderBase& builder, std::span<const Item> items, Value* tile, const auto& tiles_of,
                 const auto& visit) {
  if (items.size() == 1) {
    visit(items[0], tile);
    return;
  }
  const std::span<const Item> first = items.first(items.size() / 2);
  int64_t tiles = 0;
  for (const Item& item : first) tiles += tiles_of(item);
  emit_if(
      builder, is_below(builder, tile, tiles), [&] { emit_choice(builder, first, tile, tiles_of, visit); },
      [&] {
        emit_choice(builder, items.subspan(first.size()), builder.CreateSub(tile, builder.getInt32(tiles)),
                    tiles_of, visit);
      });
}

/// Parts that differ only in their buffers, as the updates of equal layers do. They share their code.
using EqualParts = std::vector<const Kernel*>;

void emit_equal_parts(const TileContext& launch, const EqualParts& parts, Value* tile) {
  llvm::IRBuilderBase& builder = launch.builder;
  const Kernel& model = *parts[0];
  const std::vector<plan::Argument> own = arguments(launch.program, model);
  std::vector<Variable> pointers;
  pointers.reserve(own.size());
  for (const plan::Argument& argument : own)
    pointers.emplace_back(builder, launch.pointers.at(argument.buffer));
  const Variable own_tile(builder, tile);
  emit_choice(
      builder, std::span(parts), tile, [](const Kernel* part) { return part->tiles(); },
      [&](const Kernel* part, Value* within) {
        own_tile.set(within);
        for (size_t i = 0; const plan::Argument& argument : arguments(launch.program, *part))
          pointers[i++].set(launch.pointers.at(argument.buffer));
      });
  TileContext context{
      .program = launch.program, .kernel = model, .builder = builder, .narrows_indices = true};
  for (size_t i = 0; i < own.size(); ++i) context.pointers[own[i].buffer] = pointers[i].get();
  emit_part(std::move(context), launch.kernel.threads, own_tile.get());
}

void emit_parts(const TileContext& launch) {
  std::vector<EqualParts> groups;
  std::map<std::string, size_t> numbers;
  for (const Kernel& part : launch.kernel.each_part()) {
    const auto [known, is_new] = numbers.try_emplace(code_identity(launch.program, part), groups.size());
    (is_new ? groups.emplace_back() : groups[known->second]).push_back(&part);
  }
  emit_choice<EqualParts>(
      launch.builder, groups, block_number(launch.builder),
      [](const EqualParts& parts) { return std::ssize(parts) * parts[0]->tiles(); },
      [&](const EqualParts& parts, Value* tile) { emit_equal_parts(launch, parts, tile); });
}

/// Declares how the kernel uses each argument, and its size in bytes. Memory checkers can then tell the
/// buffers within the arena apart.
std::string arguments_comment(const Program& program, const Kernel& kernel, const std::string& name) {
  std::string comment = "// gradplan.arguments " + name;
  for (const plan::Argument& argument : arguments(program, kernel)) {
    comment += fmt::format(" {}{}:{}", argument.access != plan::Access::write ? "r" : "",
                           argument.access != plan::Access::read ? "w" : "",
                           program.buffers[argument.buffer].bytes());
  }
  return comment;
}

}  // namespace

void emit_kernel(Program& program, const Kernel& kernel, const std::string& name, const Backend& backend,
                 llvm::Module& module) {
  llvm::IRBuilder<> builder(module.getContext());
  const std::vector<plan::Argument> globals = arguments(program, kernel);
  const std::vector<llvm::Type*> parameters(globals.size(), builder.getPtrTy(kGlobalSpace));
  auto* function = llvm::Function::Create(llvm::FunctionType::get(builder.getVoidTy(), parameters, false),
                                          llvm::GlobalValue::ExternalLinkage, name, module);
  backend.prepare_function(*function);
  function->setCallingConv(llvm::CallingConv::PTX_Kernel);
  function->addFnAttr("nvvm.reqntid", std::to_string(kernel.threads));
  // Without this, ptxas spills a few registers wherever that lets one more block fit.
  function->addFnAttr("nvvm.minctasm", "1");
  builder.SetInsertPoint(llvm::BasicBlock::Create(builder.getContext(), "entry", function));

  TileContext context{program, kernel, builder};
  for (size_t i = 0; i < globals.size(); ++i) {
    // With this, LLVM joins loads of neighbouring elements. It may widen them to the alignment, so the
    // buffer's end must have it too.
    const int64_t alignment = std::gcd(kVectorBytes, program.buffers[globals[i].buffer].bytes());
    function->addParamAttr(i,
                           llvm::Attribute::getWithAlignment(builder.getContext(), llvm::Align(alignment)));
    // `noalias` would let LLVM move an access across the barrier that orders it with another thread's.
    if (globals[i].access == plan::Access::read) {
      function->addParamAttr(i, llvm::Attribute::NoAlias);
      function->addParamAttr(i, llvm::Attribute::ReadOnly);
    }
    context.pointers.emplace(globals[i].buffer, function->getArg(i));
  }
  emit_parts(context);
  builder.CreateRetVoid();
  module.appendModuleInlineAsm(arguments_comment(program, kernel, name));
}

}  // namespace gradplan::codegen::cuda

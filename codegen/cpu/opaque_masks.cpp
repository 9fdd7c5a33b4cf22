#include "codegen/cpu/opaque_masks.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/Module.h>

#include <algorithm>
#include <map>

namespace gradplan::codegen::cpu {
namespace {

constexpr unsigned kMaskOperand = 1;
// Narrower elements are loaded one by one.
constexpr unsigned kMaskBits = 32;

/// The last lane repeats where the vector ends.
llvm::Value* lanes_from(llvm::IRBuilderBase& builder, llvm::Value* vector, unsigned first, unsigned lanes) {
  const unsigned own = llvm::cast<llvm::FixedVectorType>(vector->getType())->getNumElements();
  std::vector<int> picks(lanes);
  for (unsigned lane = 0; lane < lanes; ++lane)
    picks[lane] = static_cast<int>(std::min(first + lane, own - 1));
  return first == 0 && own == lanes ? vector : builder.CreateShuffleVector(vector, picks);
}

/// Passes each register of the mask through an empty instruction, in the form that the load wants anyway.
llvm::Value* opaque_copy(llvm::Instruction* mask) {
  llvm::IRBuilder<> builder(mask->getContext());
  builder.SetInsertPoint(mask->getInsertionPointAfterDef().value_or(mask->getIterator()));
  const unsigned lanes = llvm::cast<llvm::FixedVectorType>(mask->getType())->getNumElements();
  auto* type = llvm::FixedVectorType::get(builder.getIntNTy(kMaskBits), lanes <= 4 ? 4 : 8);
  std::vector<llvm::Value*> registers;
  for (unsigned first = 0; first < lanes; first += type->getNumElements()) {
    llvm::CallInst* call = builder.CreateCall(
        llvm::InlineAsm::get(llvm::FunctionType::get(type, {type}, false), "", "=x,0", false),
        {builder.CreateSExt(lanes_from(builder, mask, first, type->getNumElements()), type)});
    call->setDoesNotAccessMemory();
    call->setDoesNotThrow();
    registers.push_back(call);
  }
  llvm::Value* whole = registers.size() == 1 ? registers[0] : llvm::concatenateVectors(builder, registers);
  return builder.CreateIsNeg(lanes_from(builder, whole, 0, lanes));
}

}  // namespace

void make_masks_opaque(llvm::Module& module) {
  std::map<llvm::Instruction*, llvm::Value*> copies;
  for (llvm::Function& function : module) {
    for (llvm::Instruction& instruction : llvm::instructions(function)) {
      auto* load = llvm::dyn_cast<llvm::IntrinsicInst>(&instruction);
      if (load == nullptr || load->getIntrinsicID() != llvm::Intrinsic::masked_load ||
          load->getType()->getScalarSizeInBits() < kMaskBits)
        continue;
      auto* mask = llvm::dyn_cast<llvm::Instruction>(load->getArgOperand(kMaskOperand));
      if (mask == nullptr) continue;
      if (!copies.contains(mask)) copies[mask] = opaque_copy(mask);
      load->setArgOperand(kMaskOperand, copies[mask]);
    }
  }
}

}  // namespace gradplan::codegen::cpu

#include "codegen/cpu/join_functions.h"

#include <llvm/IR/Instructions.h>
#include <llvm/IR/Module.h>
#include <llvm/Transforms/Utils/BasicBlockUtils.h>

namespace gradplan::codegen::cpu {

void join_functions(llvm::Module& module) {
  for (llvm::Function& tiles : llvm::make_early_inc_range(module)) {
    if (!tiles.hasInternalLinkage() || !tiles.hasOneUse()) continue;
    // The entry is one block, which ends with this call.
    auto* call = llvm::cast<llvm::CallInst>(tiles.user_back());
    llvm::BasicBlock* entry = call->getParent();
    llvm::BasicBlock* start = &tiles.getEntryBlock();
    for (llvm::Argument& parameter : tiles.args())
      parameter.replaceAllUsesWith(call->getArgOperand(parameter.getArgNo()));
    entry->getTerminator()->eraseFromParent();
    call->eraseFromParent();
    entry->getParent()->splice(entry->getParent()->end(), &tiles);
    llvm::BranchInst::Create(start, entry);
    llvm::MergeBlockIntoPredecessor(start);
    tiles.eraseFromParent();
  }
}

}  // namespace gradplan::codegen::cpu

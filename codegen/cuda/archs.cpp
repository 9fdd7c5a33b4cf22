#include "codegen/cuda/archs.h"

#include <llvm/Analysis/ValueTracking.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Transforms/Utils/Local.h>

#include <algorithm>
#include <array>
#include <mutex>

namespace gradplan::codegen::cuda {
namespace {

constexpr std::array kArchs{Arch{"sm_80", 164 << 10, false}, Arch{"sm_86", 100 << 10, false},
                            Arch{"sm_89", 100 << 10, false}, Arch{"sm_90", 228 << 10, true},
                            Arch{"sm_100", 228 << 10, true}, Arch{"sm_120", 100 << 10, true}};

void initialize() {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
}

/// LLVM joins neighbouring loads that it knows to be aligned, and then reads the gaps between them too. That
/// is harmless only where no thread writes, and where a gap shares no register with an element. Elsewhere it
/// may join pairs, which have no gaps.
void align_loads(llvm::Module& module) {
  const llvm::DataLayout& layout = module.getDataLayout();
  for (llvm::Function& function : module) {
    for (llvm::Instruction& instruction : llvm::instructions(function)) {
      auto* load = llvm::dyn_cast<llvm::LoadInst>(&instruction);
      if (load == nullptr || load->getType()->isVectorTy()) continue;
      llvm::Value* address = load->getPointerOperand();
      const auto* buffer = llvm::dyn_cast<llvm::Argument>(llvm::getUnderlyingObject(address));
      const uint64_t bytes = layout.getTypeStoreSize(load->getType());
      if (buffer == nullptr || bytes < sizeof(uint32_t)) continue;
      llvm::Align known = llvm::getKnownAlignment(address, layout);
      if (!buffer->onlyReadsMemory()) known = std::min(known, llvm::Align(2 * bytes));
      load->setAlignment(std::max(load->getAlign(), known));
    }
  }
}

}  // namespace

const Arch& arch_named(std::string_view name) {
  std::vector<std::string> names(kArchs.size());
  std::ranges::transform(kArchs, names.begin(), &Arch::name);
  codegen::check_arch("cuda", name, names);
  return *std::ranges::find(kArchs, name, &Arch::name);
}

Backend make_backend(std::string_view arch) {
  static std::once_flag initialized;
  std::call_once(initialized, initialize);
  return Backend({.triple = "nvptx64-nvidia-cuda",
                  .arch = std::string(arch_named(arch).name),
                  .more_cleanup = ",infer-address-spaces",
                  .after_cleanup = align_loads});
}

}  // namespace gradplan::codegen::cuda

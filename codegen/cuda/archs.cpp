#include "codegen/cuda/archs.h"

#include <llvm/Support/TargetSelect.h>

#include <mutex>

namespace gradplan::codegen::cuda {
namespace {

void initialize() {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
}

}  // namespace

void check_arch(std::string_view arch) {
  codegen::check_arch("cuda", arch, {"sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"});
}

Backend make_backend(std::string_view arch) {
  static std::once_flag initialized;
  std::call_once(initialized, initialize);
  check_arch(arch);
  return Backend(
      {.triple = "nvptx64-nvidia-cuda", .arch = std::string(arch), .more_cleanup = ",infer-address-spaces"});
}

}  // namespace gradplan::codegen::cuda

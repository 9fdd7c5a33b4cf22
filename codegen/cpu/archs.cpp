#include "codegen/cpu/archs.h"

#include <llvm/ADT/StringMap.h>
#include <llvm/IR/Function.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/TargetParser/Host.h>

#include <algorithm>
#include <mutex>
#include <span>

#include "codegen/cpu/opaque_masks.h"
#include "support/error.h"

namespace gradplan::codegen::cpu {
namespace {

const std::vector<Arch> kArchs{
    {"x86-64-v3", 32, 16, {"avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"}},
    {"x86-64-v4", 64, 32, {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}},
};

void initialize() {
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
  LLVMInitializeX86AsmParser();  // For inline assembly.
}

void prepare_function(llvm::Function& function) {
  function.setDSOLocal(true);  // A blob has no global offset table.
  function.setAlignment(llvm::Align(64));
  function.addFnAttr("probe-stack", "inline-asm");
  // The tuning of x86-64-v4 itself prefers 256-bit vectors. The generic one has no view on their width.
  function.addFnAttr("tune-cpu", "generic");
}

}  // namespace

const Arch& find_arch(std::string_view name) {
  std::vector<std::string> names(kArchs.size());
  std::ranges::transform(kArchs, names.begin(), &Arch::name);
  check_arch("cpu", name, names);
  return *std::ranges::find(kArchs, name, &Arch::name);
}

std::string host_arch() {
  const llvm::StringMap<bool> host = llvm::sys::getHostCPUFeatures();
  std::string best;
  for (const Arch& arch : kArchs) {
    const auto missing = std::ranges::find_if(arch.added_features,
                                              [&](const std::string& name) { return !host.lookup(name); });
    if (missing != arch.added_features.end()) {
      user_check(
          !best.empty(),
          "this CPU lacks {}: the cpu target needs {} (AVX2 and FMA) or newer; use --arch to compile for "
          "another machine",
          *missing, arch.name);
      break;
    }
    best = arch.name;
  }
  return best;
}

std::vector<std::string> features_of(const Arch& arch) {
  std::vector<std::string> features;
  for (const Arch& level : std::span(kArchs.data(), &arch + 1))
    features.insert(features.end(), level.added_features.begin(), level.added_features.end());
  return features;
}

Backend make_backend(std::string_view arch) {
  static std::once_flag initialized;
  std::call_once(initialized, initialize);
  const Arch& found = find_arch(arch);
  return Backend({.triple = "x86_64-unknown-linux-gnu",
                  .arch = found.name,
                  .prepare_function = prepare_function,
                  .after_cleanup = &found == kArchs.data() ? make_masks_opaque : nullptr});
}

}  // namespace gradplan::codegen::cpu

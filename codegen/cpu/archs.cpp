#include "codegen/cpu/archs.h"

#include <llvm/ADT/StringMap.h>
#include <llvm/IR/Function.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/TargetParser/Host.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <span>

#include "codegen/cpu/join_functions.h"
#include "codegen/cpu/opaque_masks.h"
#include "support/error.h"

namespace gradplan::codegen::cpu {
namespace {

const std::vector<Arch> kArchs{
    {"x86-64-v3", "x86-64-v3", 32, 16, {"avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"}},
    {"x86-64-v4", "x86-64-v4", 64, 32, {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}},
    {"x86-64-v4-bf16", "x86-64-v4", 64, 32, {"avx512bf16"}, true},
};

// Each kernel pays for every pass, if only to set it up.
constexpr auto kSkippedPasses = std::to_array<std::string_view>({
    // Strength reduction would take a third of the time. The emitters build their addresses loop by loop
    // instead.
    "canon-freeze",
    "loop-reduce",
    // For what no kernel has: calls, exceptions, atomics, garbage collection, matrix tiles and x87 code.
    "atomic-expand",
    "callbrprepare",
    "dwarf-eh-prepare",
    "expand-memcmp",
    "fixup-statepoint-caller-saved",
    "funclet-layout",
    "gc-analysis",
    "gc-lowering",
    "indirectbr-expand",
    "mergeicmps",
    "objc-arc-contract",
    "partially-inline-libcalls",
    "replace-with-veclib",
    "shadow-stack-gc-lowering",
    "stackmap-liveness",
    "tilepreconfig",
    "x86-cf-opt",
    "x86-lower-amx-intrinsics",
    "x86-lower-amx-type",
    "x86-lower-tile-copy",
    "x86-tile-config",
    // For instrumentation, hardening and debugging, which we never ask for.
    "cfi-instr-inserter",
    "fentry-insert",
    "kcfi",
    "livedebugvalues",
    "machine-sanmd",
    "patchable-function",
    "post-inline-ee-instrument",
    "pseudo-probe-inserter",
    "regallocscoringpass",
    "remove-loads-into-fake-uses",
    "removeredundantdebugvalues",
    "safe-stack",
    "stack-frame-layout",
    "x86-lvi-load",
    "x86-lvi-ret",
    "x86-return-thunks",
    "x86-seses",
    "x86-slh",
    "xray-instrumentation",
    // These tune branchy scalar code, or what lies outside the loops.
    "consthoist",
    "early-ifcvt",
    "early-tailduplication",
    "interleaved-access",
    "lrshrink",
    "machine-combiner",
    "machine-latecleanup",
    "post-RA-sched",
    "postra-machine-sink",
    "shrink-wrap",
    "stack-coloring",
    "tailduplication",
    "x86-avoid-sfb",
    "x86-cmov-conversion",
    "x86-fixup-bw-insts",
    "x86-optimize-leas",
    "x86-partial-reduction",
});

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

void prepare_with_bf16(llvm::Function& function) {
  prepare_function(function);
  function.addFnAttr("target-features", "+avx512bf16");
}

void join_and_hide_masks(llvm::Module& module) {
  join_functions(module);
  make_masks_opaque(module);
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
    // Intel's cores with matrix tiles spend their silicon on those, and split the dot instruction into steps.
    if (arch.has_bf16_dot && host.lookup("amx-bf16")) break;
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
                  .arch = found.level,
                  .skipped_passes = kSkippedPasses,
                  .prepare_function = found.has_bf16_dot ? prepare_with_bf16 : prepare_function,
                  .after_cleanup = &found == kArchs.data() ? join_and_hide_masks : join_functions});
}

}  // namespace gradplan::codegen::cpu

#include "codegen/llvm/backend.h"

#include <fmt/format.h>
#include <llvm/IR/DiagnosticHandler.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/DiagnosticPrinter.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Support/PrettyStackTrace.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <span>

#include "codegen/llvm/opaque_masks.h"
#include "support/error.h"
#include "support/suggest.h"

namespace gradplan::codegen {
namespace {

struct CpuArch {
  std::string name;
  int64_t vector_bytes;
  int64_t vector_registers;
  std::vector<std::string> added_features;  ///< Beyond those of the arch before it.
};

const std::vector<CpuArch> kCpuArchs{
    {"x86-64-v3", 32, 16, {"avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"}},
    {"x86-64-v4", 64, 32, {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}},
};
const std::vector<std::string> kCudaArchs{"sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"};

// Kernels arrive vectorized and unrolled, so O2 makes them no faster and takes three times as long.
constexpr std::string_view kCleanupPasses =
    "sroa,early-cse,instcombine<no-verify-fixpoint>,loop-mssa(licm),simplifycfg";

const CpuArch& cpu_arch(const std::string& name) {
  const auto found = std::ranges::find(kCpuArchs, name, &CpuArch::name);
  internal_check(found != kCpuArchs.end(), "{} is not a CPU arch", name);
  return *found;
}

void check_arch(std::string_view target, std::string_view arch, const std::vector<std::string>& known) {
  if (std::ranges::find(known, arch) != known.end()) return;
  user_error("unknown arch '{}' for target {} (it has {}){}", arch, target, fmt::join(known, ", "),
             did_you_mean(arch, known));
}

void initialize_llvm() {
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
  LLVMInitializeX86AsmParser();  // For inline assembly.
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  // LLVM ends the process if a handler returns. It calls them with no lock held.
  llvm::install_fatal_error_handler(
      [](void*, const char* reason, bool) { internal_error("LLVM: {}", reason); });
  llvm::install_bad_alloc_error_handler([](void*, const char*, bool) { throw std::bad_alloc(); });
}

/// Keeps a context's first error. Left alone, LLVM prints it and exits with the status of a user's error.
struct FirstError : llvm::DiagnosticHandler {
  std::string message;

  bool handleDiagnostics(const llvm::DiagnosticInfo& diagnostic) override {
    if (diagnostic.getSeverity() == llvm::DS_Error && message.empty()) {
      llvm::raw_string_ostream stream(message);
      llvm::DiagnosticPrinterRawOStream printer(stream);
      diagnostic.print(printer);
    }
    return true;
  }
};

void run_passes(llvm::Module& module, llvm::function_ref<void()> run) {
  auto handler = std::make_unique<FirstError>();
  const std::string& error = handler->message;
  module.getContext().setDiagnosticHandler(std::move(handler));
  // The passes list themselves there for crash reports, and an exception would leave the list dangling.
  const void* crash_notes = llvm::SavePrettyStackState();
  try {
    run();
  } catch (...) {
    llvm::RestorePrettyStackState(crash_notes);
    throw;
  }
  internal_check(error.empty(), "LLVM: {}", error);
}

// Release builds of LLVM have no assertions, and crash on IR that is not valid.
void verify(const llvm::Module& module) {
  std::string problems;
  llvm::raw_string_ostream stream(problems);
  if (llvm::verifyModule(module, &stream)) internal_error("the generated LLVM IR is not valid: {}", problems);
}

std::string emit(llvm::TargetMachine& machine, llvm::Module& module, llvm::CodeGenFileType type) {
  verify(module);
  llvm::SmallString<0> output;
  llvm::raw_svector_ostream stream(output);
  const LeakedOnError<llvm::legacy::PassManager> passes;
  const bool failed = machine.addPassesToEmitFile(*passes, stream, nullptr, type);
  internal_check(!failed, "LLVM cannot emit this kind of file for {}", machine.getTargetCPU().str());
  run_passes(module, [&] { passes->run(module); });
  return std::string(output);
}

}  // namespace

std::string host_arch() {
  const llvm::StringMap<bool> host = llvm::sys::getHostCPUFeatures();
  std::string best;
  for (const CpuArch& arch : kCpuArchs) {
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

Backend Backend::cpu(std::string_view arch) {
  std::vector<std::string> names(kCpuArchs.size());
  std::ranges::transform(kCpuArchs, names.begin(), &CpuArch::name);
  check_arch("cpu", arch, names);
  return {"x86_64-unknown-linux-gnu", arch};
}

Backend Backend::cuda(std::string_view arch) {
  check_arch("cuda", arch, kCudaArchs);
  return {"nvptx64-nvidia-cuda", arch};
}

Backend::Backend(std::string_view triple, std::string_view arch) {
  static std::once_flag initialized;
  std::call_once(initialized, initialize_llvm);

  const llvm::Triple parsed{llvm::StringRef(triple)};
  std::string error;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(parsed, error);
  internal_check(target != nullptr, "LLVM: {}", error);
  machine_.reset(target->createTargetMachine(parsed, arch, /*Features=*/"", llvm::TargetOptions(),
                                             llvm::Reloc::PIC_, llvm::CodeModel::Small));
  internal_check(machine_ != nullptr, "LLVM has no back end for {}", arch);
}

Backend::Backend(Backend&&) noexcept = default;
Backend& Backend::operator=(Backend&&) noexcept = default;
Backend::~Backend() = default;

std::string Backend::arch() const { return machine_->getTargetCPU().str(); }
bool Backend::is_cuda() const { return machine_->getTargetTriple().isNVPTX(); }
int64_t Backend::vector_bytes() const { return cpu_arch(arch()).vector_bytes; }
int64_t Backend::vector_registers() const { return cpu_arch(arch()).vector_registers; }

std::vector<std::string> Backend::cpu_features() const {
  std::vector<std::string> features;
  for (const CpuArch& level : std::span(kCpuArchs.data(), &cpu_arch(arch()) + 1)) {
    features.insert(features.end(), level.added_features.begin(), level.added_features.end());
  }
  return features;
}

std::unique_ptr<llvm::Module> Backend::new_module(llvm::LLVMContext& context) const {
  auto module = std::make_unique<llvm::Module>("gradplan", context);
  module->setTargetTriple(machine_->getTargetTriple());
  module->setDataLayout(machine_->createDataLayout());
  return module;
}

void Backend::prepare_function(llvm::Function& function) const {
  function.setDoesNotThrow();
  function.addFnAttr("no-builtins");  // Or loops become calls to memset and memcpy.
  function.addFnAttr("target-cpu", machine_->getTargetCPU());
  if (is_cuda()) return;
  function.setDSOLocal(true);  // A blob has no global offset table.
  function.setAlignment(llvm::Align(64));
  function.addFnAttr("probe-stack", "inline-asm");
  // The tuning of x86-64-v4 itself prefers 256-bit vectors. The generic one has no view on their width.
  function.addFnAttr("tune-cpu", "generic");
}

void Backend::optimize(llvm::Module& module) const {
  verify(module);

  // In this order, because each manager's destructor reaches into the ones before it.
  const LeakedOnError<llvm::LoopAnalysisManager> loops;
  const LeakedOnError<llvm::FunctionAnalysisManager> functions;
  const LeakedOnError<llvm::CGSCCAnalysisManager> call_graph;
  const LeakedOnError<llvm::ModuleAnalysisManager> modules;
  llvm::PassBuilder builder(machine_.get());
  builder.registerLoopAnalyses(*loops);
  builder.registerFunctionAnalyses(*functions);
  builder.registerCGSCCAnalyses(*call_graph);
  builder.registerModuleAnalyses(*modules);
  builder.crossRegisterProxies(*loops, *functions, *call_graph, *modules);

  const LeakedOnError<llvm::ModulePassManager> passes;
  const std::string pipeline =
      fmt::format("function({}{})", kCleanupPasses, is_cuda() ? ",infer-address-spaces" : "");
  if (llvm::Error error = builder.parsePassPipeline(*passes, pipeline)) {
    internal_error("LLVM: {}", llvm::toString(std::move(error)));
  }
  run_passes(module, [&] { passes->run(module, *modules); });
  if (arch() == kCpuArchs.front().name) make_masks_opaque(module);
}

std::string Backend::assembly(llvm::Module& module) const {
  return emit(*machine_, module, llvm::CodeGenFileType::AssemblyFile);
}

CodeBlob Backend::machine_code(llvm::Module& module) const {
  internal_check(!is_cuda(), "the driver makes the machine code for {}", arch());
  return link_blob(emit(*machine_, module, llvm::CodeGenFileType::ObjectFile));
}

}  // namespace gradplan::codegen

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
#include <llvm/Target/TargetMachine.h>

#include <algorithm>
#include <mutex>
#include <new>

#include "support/error.h"
#include "support/suggest.h"

namespace gradplan::codegen {
namespace {

// Kernels arrive vectorized and unrolled, so O2 makes them no faster and takes three times as long.
constexpr std::string_view kCleanupPasses =
    "sroa,early-cse,instcombine<no-verify-fixpoint>,loop-mssa(licm),simplifycfg";

void install_error_handlers() {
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

class SelectivePassManager : public llvm::legacy::PassManager {
 public:
  explicit SelectivePassManager(std::span<const std::string_view> skipped) : skipped_(skipped) {}

  void add(llvm::Pass* pass) override {
    const llvm::PassInfo* info = llvm::Pass::lookupPassInfo(pass->getPassID());
    if (info != nullptr && llvm::is_contained(skipped_, std::string_view(info->getPassArgument()))) {
      delete pass;
    } else {
      PassManager::add(pass);
    }
  }

 private:
  std::span<const std::string_view> skipped_;
};

std::string emit(llvm::TargetMachine& machine, std::span<const std::string_view> skipped_passes,
                 llvm::Module& module, llvm::CodeGenFileType type) {
  llvm::SmallString<0> output;
  llvm::raw_svector_ostream stream(output);
  const LeakedOnError passes(std::make_unique<SelectivePassManager>(skipped_passes));
  const bool failed = machine.addPassesToEmitFile(*passes, stream, nullptr, type);
  internal_check(!failed, "LLVM cannot emit this kind of file for {}", machine.getTargetCPU().str());
  run_passes(module, [&] { passes->run(module); });
  return std::string(output);
}

}  // namespace

void check_arch(std::string_view target, std::string_view arch, const std::vector<std::string>& known) {
  if (std::ranges::find(known, arch) != known.end()) return;
  user_error("unknown arch '{}' for target {} (it has {}){}", arch, target, fmt::join(known, ", "),
             did_you_mean(arch, known));
}

Backend::Backend(Description description) : description_(std::move(description)) {
  static std::once_flag installed;
  std::call_once(installed, install_error_handlers);

  const llvm::Triple triple(description_.triple);
  std::string error;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(triple, error);
  internal_check(target != nullptr, "LLVM: {}", error);
  machine_.reset(target->createTargetMachine(triple, description_.arch, /*Features=*/"",
                                             llvm::TargetOptions(), llvm::Reloc::PIC_,
                                             llvm::CodeModel::Small));
  internal_check(machine_ != nullptr, "LLVM has no back end for {}", description_.arch);
}

Backend::Backend(Backend&&) noexcept = default;
Backend& Backend::operator=(Backend&&) noexcept = default;
Backend::~Backend() = default;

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
  if (description_.prepare_function != nullptr) description_.prepare_function(function);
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
  const std::string pipeline = fmt::format("function({}{})", kCleanupPasses, description_.more_cleanup);
  if (llvm::Error error = builder.parsePassPipeline(*passes, pipeline)) {
    internal_error("LLVM: {}", llvm::toString(std::move(error)));
  }
  run_passes(module, [&] { passes->run(module, *modules); });
  if (description_.after_cleanup != nullptr) description_.after_cleanup(module);
}

std::string Backend::assembly(llvm::Module& module) const {
  return emit(*machine_, description_.skipped_passes, module, llvm::CodeGenFileType::AssemblyFile);
}

std::string Backend::object_file(llvm::Module& module) const {
  return emit(*machine_, description_.skipped_passes, module, llvm::CodeGenFileType::ObjectFile);
}

}  // namespace gradplan::codegen

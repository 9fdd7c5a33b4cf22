#include "codegen/generate_code.h"

#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/Threading.h>

#include <atomic>
#include <future>

#include "codegen/kernel/identity.h"
#include "support/compile_monitor.h"
#include "support/wait.h"

namespace gradplan::codegen {
namespace {

std::string compile(const KernelSource& source, const Target& target, const Backend& backend) {
  IsolatedKernel alone(*source.program, *source.kernel);
  const LeakedOnError<llvm::LLVMContext> context;
  context->setDiscardValueNames(true);
  const LeakedOnError module(backend.new_module(*context));
  target.emit(alone.program, alone.kernel, std::string(kKernelSymbol), backend, *module);
  backend.optimize(*module);
  return target.assemble(backend, *module);
}

}  // namespace

std::vector<std::string> generate_code(std::span<const KernelSource> kernels, const Target& target,
                                       const CodeCache* cache) {
  const Activity activity("LLVM");
  const std::string arch = target.empty_plan().arch;
  std::vector<std::string> codes(kernels.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    const Backend backend = target.backend();
    for (size_t i = next++; i < kernels.size(); i = next++) {
      const std::string key = fmt::format("{} {}", arch, kernels[i].identity);
      std::optional<std::string> cached = cache != nullptr ? cache->find(key) : std::nullopt;
      codes[i] = cached ? std::move(*cached) : compile(kernels[i], target, backend);
      if (cache != nullptr && !cached) cache->store(key, codes[i]);
    }
  };
  // This thread only waits. The passes have fragmented its heap, which would slow LLVM down.
  std::vector<std::future<void>> workers(
      std::min<size_t>(kernels.size(), llvm::hardware_concurrency().compute_thread_count()));
  try {
    for (std::future<void>& worker : workers)
      worker = std::async(std::launch::async | std::launch::deferred, work);
    for (std::future<void>& worker : workers) get_unless_cancelled(worker);
  } catch (...) {
    next = kernels.size();  // The workers stop after their present kernels.
    throw;
  }
  if (cache != nullptr) cache->evict();
  return codes;
}

}  // namespace gradplan::codegen

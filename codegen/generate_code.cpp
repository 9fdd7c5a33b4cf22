#include "codegen/generate_code.h"

#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/Threading.h>

#include <future>
#include <mutex>

#include "support/compile_monitor.h"

namespace gradplan::codegen {

std::vector<std::string> generate_code(std::span<const KernelSource> kernels, const Target& target) {
  const Activity activity("LLVM");
  std::vector<std::string> codes(kernels.size());
  std::mutex emitting;
  size_t next = 0;
  const auto work = [&] {
    const Backend backend = target.backend();
    while (true) {
      stop_if_cancelled();
      const LeakedOnError<llvm::LLVMContext> context;
      const LeakedOnError module(backend.new_module(*context));
      std::unique_lock lock(emitting);
      const size_t i = next++;
      if (i >= kernels.size()) return;
      target.emit(*kernels[i].program, *kernels[i].kernel, std::string(kKernelSymbol), backend, *module);
      lock.unlock();
      backend.optimize(*module);
      codes[i] = target.assemble(backend, *module);
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 <
         std::min<size_t>(kernels.size(), llvm::hardware_concurrency().compute_thread_count()))
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  try {
    work();
  } catch (...) {
    const std::scoped_lock lock(emitting);
    next = kernels.size();  // The helpers stop too.
    throw;
  }
  for (std::future<void>& helper : helpers) helper.get();
  return codes;
}

}  // namespace gradplan::codegen

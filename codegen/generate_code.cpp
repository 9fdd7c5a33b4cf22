#include "codegen/generate_code.h"

#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/Threading.h>

#include <atomic>
#include <future>

#include "codegen/kernel/identity.h"
#include "support/compile_monitor.h"

namespace gradplan::codegen {
namespace {

constexpr std::chrono::milliseconds kCancelInterval{50};

double cpu_now() {
  timespec t;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
  return t.tv_sec * 1e3 + t.tv_nsec * 1e-6;
}
std::string compile(const KernelSource& source, const Target& target, const Backend& backend) {
  IsolatedKernel alone(*source.program, *source.kernel);
  const LeakedOnError<llvm::LLVMContext> context;
  context->setDiscardValueNames(true);
  const LeakedOnError module(backend.new_module(*context));
  const auto t0 = cpu_now();
  target.emit(alone.program, alone.kernel, std::string(kKernelSymbol), backend, *module);
  const auto t1 = cpu_now();
  const auto n1 = module->getInstructionCount();
  backend.optimize(*module);
  const auto t2 = cpu_now();
  const auto n2 = module->getInstructionCount();
  std::string code = target.assemble(backend, *module);
  if (getenv("STATS")) {
    std::string l;
    for (auto& s : source.kernel->stages) l += s.label + ",";
    fmt::print("K {} {} {:.2f} {:.2f} {:.2f} {} {} {}\n", main_stage(*source.kernel).label, code.size(),
               t1 - t0, t2 - t1, cpu_now() - t2, n1, n2, l);
  }
  return code;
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
    for (std::future<void>& worker : workers) worker = std::async(std::launch::async | std::launch::deferred, work);
    for (std::future<void>& worker : workers) {
      while (worker.wait_for(kCancelInterval) == std::future_status::timeout) stop_if_cancelled();
      worker.get();
    }
  } catch (...) {
    next = kernels.size();  // The workers stop after their present kernels.
    throw;
  }
  if (cache != nullptr) cache->evict();
  return codes;
}

}  // namespace gradplan::codegen

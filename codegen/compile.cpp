#include "codegen/compile.h"

#include <fmt/format.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/Threading.h>
#include <llvm/Support/raw_ostream.h>

#include <algorithm>
#include <deque>
#include <future>
#include <map>
#include <mutex>

#include "codegen/collective_plan.h"
#include "codegen/cpu/emit.h"
#include "codegen/cpu/schedule.h"
#include "codegen/cuda/emit.h"
#include "codegen/cuda/schedule.h"
#include "codegen/cuda/share_launches.h"
#include "codegen/cuda/streams/plan_streams.h"
#include "codegen/kernel/lower.h"
#include "codegen/kernel/overwrite_operands.h"
#include "codegen/kernel/print.h"
#include "codegen/memory_plan.h"
#include "plan/report.h"
#include "plan/validate.h"
#include "support/compile_monitor.h"

namespace gradplan::codegen {
namespace {

constexpr int64_t kKernelsPerBatch = 4;
// Fewer launches are worth this share of the arena, with a budget and without.
constexpr int64_t kBudgetPeakShare = 256;
constexpr int64_t kFreePeakShare = 24;

Backend make_backend(const Options& options) {
  if (options.target == plan::Target::cuda)
    return Backend::cuda(options.arch.empty() ? "sm_80" : options.arch);
  return Backend::cpu(options.arch.empty() ? host_arch() : options.arch);
}

cuda::Machine gpu_of(const Options& options) {
  if (!options.forces_rewrites)
    return {.precision = options.precision, .product_shape = options.product_shape};
  return {.precision = options.precision, .multiprocessors = 1, .launch_time = 0, .latency = 0};
}

/// Or the driver would refuse the plan, on another machine and much later.
void check_fits_gpu(const Program& program, const Kernel& kernel, const plan::Kernel& planned) {
  const std::string origin = to_string(main_stage(kernel).origin);
  const int64_t parameters = std::ssize(arguments(program, kernel));
  internal_check(parameters <= cuda::kMaxParameters,
                 "{}: the kernel {} has {} parameters, and a GPU takes {}", origin, planned.name, parameters,
                 cuda::kMaxParameters);
  internal_check(planned.scratch_bytes <= cuda::kMaxSharedBytes,
                 "{}: the kernel {} needs {} bytes of shared memory, and a GPU has {}", origin, planned.name,
                 planned.scratch_bytes, cuda::kMaxSharedBytes);
}

/// Empty for a variant on one stream.
std::string stream_comment(const plan::Variant& variant, int64_t index) {
  if (std::ranges::none_of(variant.launches, &plan::Launch::stream)) return "";
  const plan::Launch& launch = variant.launches[index];
  return fmt::format("// launch {} on stream {}{}{}\n", index, launch.stream,
                     launch.waits.empty() ? "" : ", after ", fmt::join(launch.waits, ", "));
}

/// A module's functions as scheduled kernels, and the plan without its code.
class Compilation {
 public:
  Compilation(const ir::Module& module, const Options& options)
      : backend_(make_backend(options)),
        gpu_(gpu_of(options)),
        peak_share_(options.memory_budget ? kBudgetPeakShare : kFreePeakShare) {
    user_check(!module.functions.empty(), "the model has no entry");
    plan_.target = options.target;
    plan_.replicas = options.replicas;
    plan_.arch = backend_.arch();
    if (!backend_.is_cuda()) {
      plan_.cpu_features = backend_.cpu_features();
      plan_.max_threads = options.max_threads;
      machine_ = {.vector_bytes = backend_.vector_bytes(), .vector_registers = backend_.vector_registers()};
    }
    for (const StateVariable& variable : module.state) {
      const auto layout = options.state_layouts.find(variable.name);
      const Shape& shape = variable.type.shape;
      plan_.state.push_back({variable, layout == options.state_layouts.end() || variable.is_sharded()
                                           ? row_major_strides(shape)
                                           : strides_in_layout(shape, layout->second)});
    }
    for (const auto& function : module.functions) add_variant(*function);
  }

  /// It comes last, since it takes whatever memory the budget has left.
  void use_streams(const Options& options) {
    if (!backend_.is_cuda()) return;
    const Activity activity("streams");
    plan_streams(plan_, options.streams, options.memory_budget, traits_of(plan_.target));
  }

  plan::Plan without_code() && { return std::move(plan_); }

  std::string kernels_text() const {
    std::string text;
    for (const Unit& unit : units_) {
      text += fmt::format("{}// entry {}\n", text.empty() ? "" : "\n", ir::quote(unit.entry));
      const auto entry = std::ranges::find(plan_.entries, unit.entry, &plan::Entry::name);
      int64_t launch = 0;
      for (size_t i = 0; i < unit.program.kernels.size(); ++i) {
        const Kernel& kernel = unit.program.kernels[i];
        if (const std::optional<LoopMark> mark = kernel.mark()) {
          text += mark->opens ? fmt::format("repeat {} times\n", mark->trips) : "end repeat\n";
        } else {
          text += stream_comment(entry->variants[unit.variant], launch++);
          text += print(unit.program, kernel,
                        kernel.has_code() ? plan_.kernels[unit.kernel_numbers[i]].name : "");
        }
      }
    }
    return text;
  }

  std::string llvm_text() {
    return text_of_all_kernels([](const llvm::Module& module) {
      std::string text;
      llvm::raw_string_ostream stream(text);
      module.print(stream, nullptr);
      return text;
    });
  }

  std::string assembly() {
    std::string text = text_of_all_kernels([&](llvm::Module& module) { return backend_.assembly(module); });
    for (size_t i = 0; backend_.is_cuda() && i < sources_.size(); ++i) {
      text += cuda::arguments_comment(*sources_[i].program, *sources_[i].kernel, plan_.kernels[i].name);
    }
    return text;
  }

  plan::Plan finish() && {
    const Activity activity("LLVM");
    if (backend_.is_cuda()) {
      const std::string ptx = assembly();
      const auto bytes = std::as_bytes(std::span(ptx));
      plan_.code.assign(bytes.begin(), bytes.end());
    } else {
      add_machine_code();
    }
    return std::move(plan_);
  }

 private:
  struct Unit {
    std::string entry;
    Program program;
    ir::Ints kernel_numbers;
    size_t variant = 0;
  };

  /// The first use of one of the plan's kernels.
  struct Source {
    Program* program;
    const Kernel* kernel;
  };

  void add_variant(const ir::Function& function) {
    Unit& unit = units_.emplace_back();
    unit.entry = function.name;
    Program& program = unit.program;
    const Activity whole("kernels");
    std::optional<Activity> activity("stages");
    std::vector<Stage> stages =
        lower_to_stages(plan_.state, function, program, plan_.constants, traits_of(plan_.target));
    activity.emplace("tiles");
    if (backend_.is_cuda()) {
      cuda::schedule(program, std::move(stages), gpu_);
    } else {
      cpu::schedule(program, std::move(stages), machine_);
    }
    activity.emplace("sharing");
    overwrite_operands(program);
    if (backend_.is_cuda()) cuda::share_launches(program, peak_share_);
    for (const Kernel& kernel : program.kernels)
      unit.kernel_numbers.push_back(kernel.has_code() ? number_of(program, kernel) : kNone);
    activity.emplace("arena");
    plan_.arena_bytes =
        std::max(plan_.arena_bytes, plan_memory(program, unit.kernel_numbers, plan::alignment(plan_.target)));
    if (!backend_.is_cuda()) overlap_collectives(program.variant);

    user_check(plan_.arena_bytes <= plan::kMaxBytes,
               "the entry {} is too large: it needs {} bytes, and a plan can address {}",
               ir::quote(function.name), plan_.arena_bytes, plan::kMaxBytes);

    auto entry = std::ranges::find(plan_.entries, function.name, &plan::Entry::name);
    if (entry == plan_.entries.end()) entry = plan_.entries.insert(entry, {function.name});
    unit.variant = entry->variants.size();
    entry->variants.push_back(program.variant);
  }

  /// Repeated layers, and the entries that share a forward pass, share their code.
  int64_t number_of(Program& program, const Kernel& kernel) {
    const auto [known, is_new] = numbers_.emplace(code_identity(program, kernel), plan_.kernels.size());
    if (!is_new) return known->second;
    sources_.push_back({&program, &kernel});
    plan_.kernels.push_back({.name = fmt::format("{}_{}", main_stage(kernel).label, known->second),
                             .tiles = kernel.tiles(),
                             .scratch_bytes = backend_.is_cuda() ? cuda::shared_bytes(program, kernel)
                                                                 : scratch_layout(program, kernel).bytes,
                             .block_threads = kernel.threads});
    const plan::Kernel& added = plan_.kernels.back();
    user_check(added.tiles <= plan::kMaxTiles && added.scratch_bytes <= plan::kMaxScratchBytes,
               main_stage(kernel).origin,
               "{} is too large for one launch: it needs {} tiles with {} bytes of scratch each",
               main_stage(kernel).label, added.tiles, added.scratch_bytes);
    if (backend_.is_cuda()) check_fits_gpu(program, kernel, added);
    return known->second;
  }

  /// LLVM works on the kernels in batches, side by side. The batches do not depend on the number of threads,
  /// so neither does the plan.
  void add_machine_code() {
    std::vector<CodeBlob> blobs(ceil_div(std::ssize(sources_), kKernelsPerBatch));
    std::mutex emitting;
    size_t next = 0;
    const auto work = [&] {
      const Backend backend = Backend::cpu(plan_.arch);
      while (true) {
        stop_if_cancelled();
        const LeakedOnError<llvm::LLVMContext> context;
        const LeakedOnError module(backend.new_module(*context));
        // Emitting adds to the programs' pools of expressions, so it goes in order.
        std::unique_lock lock(emitting);
        const size_t batch = next++;
        if (batch >= blobs.size()) return;
        emit_kernels(backend, *module, batch * kKernelsPerBatch,
                     std::min<size_t>((batch + 1) * kKernelsPerBatch, sources_.size()));
        lock.unlock();
        backend.optimize(*module);
        blobs[batch] = backend.machine_code(*module);
      }
    };
    std::vector<std::future<void>> helpers;
    while (helpers.size() + 1 <
           std::min<size_t>(blobs.size(), llvm::hardware_concurrency().compute_thread_count()))
      helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
    try {
      work();
    } catch (...) {
      const std::scoped_lock lock(emitting);
      next = blobs.size();  // The helpers stop too.
      throw;
    }
    for (std::future<void>& helper : helpers) helper.get();
    for (size_t i = 0; i < plan_.kernels.size(); ++i) {
      const CodeBlob& blob = blobs[i / kKernelsPerBatch];
      if (i % kKernelsPerBatch == 0) {
        plan_.code.resize(round_up(std::ssize(plan_.code), plan::alignment(plan_.target)));
        plan_.code.insert(plan_.code.end(), blob.bytes.begin(), blob.bytes.end());
      }
      plan_.kernels[i].code_offset =
          std::ssize(plan_.code) - std::ssize(blob.bytes) + blob.offsets.at(plan_.kernels[i].name);
    }
  }

  std::string text_of_all_kernels(llvm::function_ref<std::string(llvm::Module&)> text_of) {
    const LeakedOnError<llvm::LLVMContext> context;
    const LeakedOnError module(backend_.new_module(*context));
    emit_kernels(backend_, *module, 0, sources_.size());
    backend_.optimize(*module);
    return text_of(*module);
  }

  void emit_kernels(const Backend& backend, llvm::Module& module, size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      const auto& [program, kernel] = sources_[i];
      if (backend_.is_cuda()) {
        cuda::emit_kernel(*program, *kernel, plan_.kernels[i].name, backend, module);
      } else {
        cpu::emit_kernel(*program, *kernel, plan_.kernels[i].name, machine_, backend, module);
      }
    }
  }

  Backend backend_;
  cpu::Machine machine_;
  cuda::Machine gpu_;
  int64_t peak_share_;
  plan::Plan plan_;
  std::deque<Unit> units_;
  std::vector<Source> sources_;
  std::map<std::string, int64_t> numbers_;
};

}  // namespace

std::string arch_of(const Options& options) { return make_backend(options).arch(); }

const passes::TargetTraits& traits_of(plan::Target target) {
  return target == plan::Target::cuda ? passes::kCudaTraits : passes::kCpuTraits;
}

plan::Plan compile(const ir::Module& module, const Options& options) {
  Compilation compilation(module, options);
  compilation.use_streams(options);
  plan::Plan plan = std::move(compilation).finish();
  internal_check(plan::peak_bytes(plan) <= options.memory_budget.value_or(INT64_MAX),
                 "the plan exceeds its budget");
  return plan;
}

plan::Plan plan_without_code(const ir::Module& module, const Options& options) {
  return Compilation(module, options).without_code();
}

std::string listing(const ir::Module& module, const Options& options, Listing kind) {
  Compilation compilation(module, options);
  if (kind == Listing::kernels) {
    compilation.use_streams(options);
    return compilation.kernels_text();
  }
  return kind == Listing::llvm ? compilation.llvm_text() : compilation.assembly();
}

}  // namespace gradplan::codegen

#include "codegen/cuda/target.h"

#include <array>

#include "codegen/cost_overrides.h"
#include "codegen/cuda/archs.h"
#include "codegen/cuda/emit.h"
#include "codegen/cuda/library_call.h"
#include "codegen/cuda/link_ptx.h"
#include "codegen/cuda/schedule.h"
#include "codegen/cuda/share_launches.h"
#include "codegen/cuda/streams/plan_streams.h"
#include "codegen/kernel/overwrite_operands.h"

namespace gradplan::codegen::cuda {
namespace {

// Fewer launches are worth this share of the arena, with a budget and without.
constexpr int64_t kBudgetPeakShare = 256;
constexpr int64_t kFreePeakShare = 24;

Machine machine_for(const CompileOptions& options, std::string_view arch) {
  Machine machine{.precision = options.precision, .shared_bytes = arch_named(arch).shared_bytes};
  CostOverrides overrides(options.costs);
  overrides.apply(machine.traits);
  overrides.apply("multiprocessors", machine.multiprocessors);
  overrides.apply("launch_cycles", machine.launch_time);
  overrides.apply("latency_cycles", machine.latency);
  overrides.apply("min_sorted_terms", machine.min_sorted_terms);
  overrides.apply("min_tuned_cycles", machine.min_tuned_time);
  overrides.apply("tries_every_way", machine.tries_every_way);
  overrides.apply("window_axes", machine.window_axes);
  ProductShape shape{};
  overrides.apply("product_rows", shape[0]);
  overrides.apply("product_columns", shape[1]);
  overrides.apply("product_terms", shape[2]);
  if (shape != ProductShape{}) machine.product_shape = shape;
  overrides.check_all_applied();
  return machine;
}

/// Time is counted in a product's flops, and tensor cores do more of those while anything else happens.
passes::TargetTraits at_precision(passes::TargetTraits traits, const Precisions& precision) {
  const Precision fastest = std::max(precision.products, precision.convolutions);
  const double speed = std::array{1, 4, 8}.at(static_cast<size_t>(fastest));
  traits.byte_time *= speed;
  traits.launch_time *= speed;
  return traits;
}

class CudaTarget final : public Target {
 public:
  explicit CudaTarget(const CompileOptions& options)
      : arch_(options.arch.empty() ? kOldestArch : options.arch),
        machine_(machine_for(options, arch_)),
        traits_(at_precision(machine_.traits, options.precision)),
        streams_(options.streams),
        memory_budget_(options.memory_budget) {}

  const passes::TargetTraits& traits() const override { return traits_; }

  plan::Plan empty_plan() const override { return {.target = plan::Target::cuda, .arch = arch_}; }

  void schedule(Program& program, std::vector<Stage> stages) const override {
    cuda::schedule(program, std::move(stages), machine_);
    overwrite_operands(program);
    if (memory_budget_) drop_library_calls_at_peak(program);
    share_launches(program, memory_budget_ ? kBudgetPeakShare : kFreePeakShare);
  }

  /// Past these limits the driver would refuse the plan, on another machine and much later.
  plan::Kernel describe(const Program& program, const Kernel& kernel) const override {
    const Stage& main = main_stage(kernel);
    const int64_t parameters = std::ssize(arguments(program, kernel));
    const int64_t shared = shared_bytes(program, kernel);
    internal_check(parameters <= kMaxParameters, "{}: the kernel {} has {} parameters, and a GPU takes {}",
                   to_string(main.origin), main.label, parameters, kMaxParameters);
    internal_check(shared <= kMaxSharedBytes,
                   "{}: the kernel {} needs {} bytes of shared memory, and a GPU has {}",
                   to_string(main.origin), main.label, shared, kMaxSharedBytes);
    return {.tiles = kernel.tiles(), .scratch_bytes = shared, .block_threads = kernel.threads};
  }

  void overlap_launches(plan::Plan& plan) const override {
    plan_streams(plan, streams_, memory_budget_, machine_.traits);
  }

  Backend backend() const override { return make_backend(arch_); }

  void emit(Program& program, const Kernel& kernel, const std::string& name, const Backend& backend,
            llvm::Module& module) const override {
    emit_kernel(program, kernel, name, backend, module);
  }

  std::string assemble(const Backend& backend, llvm::Module& module) const override {
    return backend.assembly(module);
  }

  void link(std::span<const std::string> codes, plan::Plan& plan) const override {
    const std::string ptx = link_ptx(codes, plan.kernels);
    const auto bytes = std::as_bytes(std::span(ptx));
    plan.code.assign(bytes.begin(), bytes.end());
  }

 private:
  std::string arch_;
  Machine machine_;
  passes::TargetTraits traits_;
  int64_t streams_;
  std::optional<int64_t> memory_budget_;
};

}  // namespace

std::unique_ptr<Target> make_target(const CompileOptions& options) {
  return std::make_unique<CudaTarget>(options);
}

}  // namespace gradplan::codegen::cuda

#include "codegen/cpu/target.h"

#include "codegen/collective_plan.h"
#include "codegen/cost_overrides.h"
#include "codegen/cpu/archs.h"
#include "codegen/cpu/code_blob.h"
#include "codegen/cpu/emit.h"
#include "codegen/cpu/schedule.h"
#include "codegen/cpu/stream_stores.h"
#include "codegen/kernel/overwrite_operands.h"

namespace gradplan::codegen::cpu {
namespace {

class CpuTarget final : public Target {
 public:
  explicit CpuTarget(const CompileOptions& options)
      : arch_(find_arch(options.arch.empty() ? host_arch() : options.arch)),
        machine_{.vector_bytes = arch_.vector_bytes,
                 .vector_registers = arch_.vector_registers,
                 .threads = options.max_threads} {
    machine_.traits.has_narrow_products = arch_.has_bf16_dot;
    CostOverrides overrides(options.costs);
    overrides.apply(machine_.traits);
    overrides.check_all_applied();
  }

  const passes::TargetTraits& traits() const override { return machine_.traits; }

  plan::Plan empty_plan() const override {
    return {.target = plan::Target::cpu,
            .arch = arch_.name,
            .cpu_features = features_of(arch_),
            .max_threads = machine_.threads};
  }

  void schedule(Program& program, std::vector<Stage> stages) const override {
    cpu::schedule(program, std::move(stages), machine_);
    overwrite_operands(program);
    stream_stores(program, machine_);
  }

  plan::Kernel describe(const Program& program, const Kernel& kernel) const override {
    return {.tiles = kernel.tiles(), .scratch_bytes = scratch_layout(program, kernel).bytes};
  }

  void overlap_launches(plan::Plan& plan) const override {
    for (plan::Entry& entry : plan.entries) {
      for (plan::Variant& variant : entry.variants) overlap_collectives(variant);
    }
  }

  Backend backend() const override { return make_backend(arch_.name); }

  void emit(Program& program, const Kernel& kernel, const std::string& name, const Backend& backend,
            llvm::Module& module) const override {
    emit_kernel(program, kernel, name, machine_, backend, module);
  }

  std::string assemble(const Backend& backend, llvm::Module& module) const override {
    return backend.object_file(module);
  }

  void link(std::span<const std::string> codes, plan::Plan& plan) const override {
    for (size_t i = 0; i < codes.size(); ++i) {
      const CodeBlob blob = link_blob(codes[i]);
      plan.code.resize(round_up(std::ssize(plan.code), plan::alignment(plan.target)));
      plan.kernels[i].code_offset = std::ssize(plan.code) + blob.offsets.at(std::string(kKernelSymbol));
      plan.code.insert(plan.code.end(), blob.bytes.begin(), blob.bytes.end());
    }
  }

 private:
  const Arch& arch_;
  Machine machine_;
};

}  // namespace

std::unique_ptr<Target> make_target(const CompileOptions& options) {
  return std::make_unique<CpuTarget>(options);
}

}  // namespace gradplan::codegen::cpu

#include "driver/driver.h"

#include "codegen/cuda/cubin.h"
#include "codegen/generate_code.h"
#include "codegen/plan_builder.h"
#include "driver/budget_search.h"
#include "driver/identity.h"
#include "driver/placement_search.h"
#include "driver/targets.h"
#include "passes/pipeline.h"
#include "plan/memory_use.h"
#include "plan/validate.h"
#include "support/cache_folder.h"
#include "support/compile_monitor.h"
#include "support/units.h"

namespace gradplan::driver {

std::optional<codegen::CodeCache> user_cache() {
  const std::optional<std::filesystem::path> folder = cache_folder();
  return folder ? std::optional(codegen::CodeCache(*folder / "kernels", compiler_identity())) : std::nullopt;
}

void prepare_to_save(plan::Plan& plan) { codegen::cuda::add_cubin(plan); }

Compiler::Compiler(const CompileOptions& options, std::optional<codegen::CodeCache> cache)
    : target_(make_target(options)), settings_(target_->traits(), options), cache_(std::move(cache)) {}

plan::Plan Compiler::compile(ir::Module module) const { return generate(optimize(std::move(module))); }

ir::Module Compiler::optimize(ir::Module module) const {
  if (settings_.options.memory_budget) return fit_budget(module, *target_, settings_);
  passes::run_pipeline(module, settings_);
  return module;
}

plan::Plan Compiler::generate(const ir::Module& module) const {
  codegen::PlanBuilder builder(module, *target_, settings_.options);
  builder.overlap_launches();
  target_->link(codegen::generate_code(builder.kernels(), *target_, cache_ ? &*cache_ : nullptr),
                builder.plan());

  const Activity activity("verify");
  if (const auto fault = plan::find_fault(builder.plan())) internal_error("malformed plan: {}", *fault);
  internal_check(plan::peak_bytes(builder.plan()) <= settings_.options.memory_budget.value_or(INT64_MAX),
                 "the plan exceeds its budget");
  const int64_t host_budget = settings_.options.host_budget.value_or(INT64_MAX);
  user_check(plan::host_bytes(builder.plan()) <= host_budget,
             "the state on the host exceeds the host budget of {}", format_bytes(host_budget));
  return std::move(builder.plan());
}

plan::Plan Compiler::without_code(const ir::Module& module) const {
  return plan_without_code(module, *target_, settings_);
}

std::string Compiler::listing(const ir::Module& module, codegen::Listing kind) const {
  codegen::PlanBuilder builder(module, *target_, settings_.options);
  builder.overlap_launches();
  return codegen::listing(builder, *target_, kind);
}

}  // namespace gradplan::driver

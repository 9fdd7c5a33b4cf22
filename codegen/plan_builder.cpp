#include "codegen/plan_builder.h"

#include <algorithm>

#include "codegen/estimate.h"
#include "codegen/host_plan.h"
#include "codegen/kernel/identity.h"
#include "codegen/kernel/lower.h"
#include "codegen/memory_plan.h"
#include "plan/validate.h"
#include "support/compile_monitor.h"

namespace gradplan::codegen {

PlanBuilder::PlanBuilder(const ir::Module& module, const Target& target, const CompileOptions& options)
    : target_(target), plan_(target.empty_plan()) {
  user_check(!module.functions.empty(), "the model has no entry");
  plan_.replicas = options.replicas;
  for (const StateVariable& variable : module.state) {
    const auto layout = options.state_layouts.find(variable.name);
    const Shape& shape = variable.type.shape;
    plan_.state.push_back(
        {variable, layout == options.state_layouts.end() || variable.is_sharded() || variable.is_on_host
                       ? row_major_strides(shape)
                       : strides_in_layout(shape, layout->second)});
  }
  for (const auto& function : module.functions) add_variant(*function);
}

void PlanBuilder::overlap_launches() {
  const Activity activity("streams");
  target_.overlap_launches(plan_);
}

void PlanBuilder::add_variant(const ir::Function& function) {
  Unit& unit = units_.emplace_back();
  unit.entry = function.name;
  Program& program = unit.program;
  const Activity whole("kernels");
  std::optional<Activity> activity("stages");
  std::vector<Stage> stages =
      lower_to_stages(plan_.state, function, program, plan_.constants, target_.traits());
  activity.emplace("tiles");
  target_.schedule(program, std::move(stages));
  activity.emplace("sharing");
  for (const Kernel& kernel : program.kernels) {
    if (kernel.has_code()) unit.kernel_numbers[&kernel] = number_of(program, kernel);
  }
  for (const Kernel& kernel : program.kernels) {
    for (const std::vector<Kernel>* others : {&kernel.finish, &kernel.tilings}) {
      for (const Kernel& other : *others) unit.kernel_numbers[&other] = number_of(program, other);
    }
  }
  activity.emplace("arena");
  const auto known_number = [&](const Kernel& kernel) { return unit.kernel_numbers.at(&kernel); };
  plan_.arena_bytes =
      std::max(plan_.arena_bytes, plan_memory(program, known_number, plan::alignment(plan_.target)));
  user_check(plan_.arena_bytes <= plan::kMaxBytes,
             "the entry {} is too large: it needs {} bytes, and a plan can address {}",
             ir::quote(function.name), plan_.arena_bytes, plan::kMaxBytes);

  plan_.host_arena_bytes = std::max(plan_.host_arena_bytes, host_arena_bytes(program.variant));
  program.variant.estimate = StepTime(program.variant, plan_.replicas, target_.traits()).shares;

  auto entry = std::ranges::find(plan_.entries, function.name, &plan::Entry::name);
  if (entry == plan_.entries.end()) entry = plan_.entries.insert(entry, {function.name});
  unit.variant = entry->variants.size();
  entry->variants.push_back(program.variant);
}

/// Repeated layers, and the entries that share a forward pass, share their code.
int64_t PlanBuilder::number_of(const Program& program, const Kernel& kernel) {
  const auto [known, is_new] = numbers_.try_emplace(code_identity(program, kernel), plan_.kernels.size());
  if (!is_new) return known->second;
  sources_.push_back({&program, &kernel, known->first});
  const Stage& main = main_stage(kernel);
  plan::Kernel& added = plan_.kernels.emplace_back(target_.describe(program, kernel));
  added.name = fmt::format("{}_{}", main.label, known->second);
  user_check(added.tiles <= plan::kMaxTiles && added.scratch_bytes <= plan::kMaxScratchBytes, main.origin,
             "{} is too large for one launch: it needs {} tiles with {} bytes of scratch each", main.label,
             added.tiles, added.scratch_bytes);
  return known->second;
}

}  // namespace gradplan::codegen

#include "passes/pipeline.h"

#include <array>

#include "ir/verifier.h"
#include "passes/autodiff/differentiate.h"
#include "passes/fusion/fuse.h"
#include "passes/fusion/split_reductions.h"
#include "passes/layout/choose_layouts.h"
#include "passes/lower/commit.h"
#include "passes/lower/lower.h"
#include "passes/simplify/simplify.h"

namespace gradplan::passes {
namespace {

template <void (*Run)(ir::Function&)>
void for_any_target(ir::Function& function, const TargetTraits& /*traits*/) {
  Run(function);
}

constexpr std::array kPipeline{
    Pass{"differentiate", "Expand each grad into ordinary ops", for_any_target<differentiate>},
    Pass{"simplify", "Fold constants, merge equal ops and apply algebraic rules", for_any_target<simplify>},
    Pass{"lower", "Replace composites and strided input gradients with primitives", for_any_target<lower>},
    // The bodies of related composites, such as softmax and cross entropy, have much in common.
    Pass{"resimplify", "Simplify again", for_any_target<simplify>},
    // No simplification after this: it could read the status past its store, or merge away a guard.
    Pass{"commit", "Make every update depend on every check", for_any_target<commit>},
    Pass{"choose-layouts", "Choose the order of each value's axes in memory", for_any_target<choose_layouts>},
    Pass{"split-reductions", "Cut long reductions into parallel parts", split_reductions},
    Pass{"fuse", "Choose the values to store, and fuse the rest into their users", for_any_target<fuse>},
};

}  // namespace

std::span<const Pass> pipeline() { return kPipeline; }

void run_pass(const Pass& pass, ir::Module& module, const TargetTraits& traits) {
  for (const auto& function : module.functions) pass.run(*function, traits);
  try {
    ir::verify(module);
  } catch (const UserError& error) {
    internal_error("the {} pass made invalid IR: {}", pass.name, error.what());
  }
}

void run_pipeline(ir::Module& module, const TargetTraits& traits, std::string_view last) {
  for (const Pass& pass : kPipeline) {
    run_pass(pass, module, traits);
    if (pass.name == last) return;
  }
}

}  // namespace gradplan::passes

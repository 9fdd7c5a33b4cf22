#include "passes/pipeline.h"

#include <array>

#include "ir/verifier.h"
#include "passes/autodiff/differentiate.h"
#include "passes/checks/check_finite.h"
#include "passes/checks/trace_nan.h"
#include "passes/fusion/fuse.h"
#include "passes/fusion/split_reductions.h"
#include "passes/layout/choose_layouts.h"
#include "passes/loops/forward_writes.h"
#include "passes/loops/nest_scans.h"
#include "passes/loops/roll_loops.h"
#include "passes/loops/stack_products.h"
#include "passes/lower/commit.h"
#include "passes/lower/defer_late.h"
#include "passes/lower/lower.h"
#include "passes/lower/mix_precision.h"
#include "passes/memory/bands.h"
#include "passes/memory/checkpoints.h"
#include "passes/memory/chunk.h"
#include "passes/memory/fetches.h"
#include "passes/memory/schedule.h"
#include "passes/replicas/bucket.h"
#include "passes/replicas/replicate.h"
#include "passes/replicas/shard.h"
#include "passes/simplify/reassociate.h"
#include "passes/simplify/retest_masks.h"
#include "passes/simplify/simplify.h"
#include "passes/simplify/touched_rows.h"
#include "passes/winograd/permission.h"
#include "passes/winograd/winograd.h"
#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

template <void (*Run)(ir::Function&)>
void for_any_target(ir::Function& function, const Settings& /*settings*/) {
  Run(function);
}

constexpr std::array kLowering{
    Pass{"check-finite", "Check the losses and the gradients, if that is asked for",
         [](ir::Function& function, const Settings& settings) {
           if (settings.options.check_finite) check_finite(function);
         }},
    Pass{"permit-winograd",
         "Mark the convolutions where nothing can tell Winograd's method from a direct sum", nullptr,
         [](ir::Module& module, const Settings& /*settings*/) { permit_winograd(module); }},
    Pass{"forward-writes", "Read what was written into a slice from where it came",
         for_any_target<forward_writes>},
    Pass{"roll-loops", "Turn long runs of repeated ops into scans", for_any_target<roll_loops>},
    Pass{"nest-scans", "Make a long scan two short ones, if memory is tight",
         [](ir::Function& function, const Settings& settings) {
           if (settings.memory.nests_scans) nest_scans(function);
         }},
    Pass{"open-checkpoints", "Replace each checkpoint with its ops and a marker",
         for_any_target<open_checkpoints>},
    // Before differentiation, each gradient gains from it too.
    Pass{"reassociate", "Reorder linear maps where that saves work", for_any_target<reassociate>},
    Pass{"differentiate", "Expand each grad into ordinary ops",
         [](ir::Function& function, const Settings& settings) {
           differentiate(function, settings.options.trace_nan ? kBackwardMark : "");
         }},
    Pass{"replicate", "Average the parameters' gradients over the replicas", nullptr, replicate},
    Pass{"simplify", "Fold constants, merge equal ops and apply algebraic rules", for_any_target<simplify>},
    Pass{"stack-products", "Do a loop's sum of small products as one product after it",
         [](ir::Function& function, const Settings& settings) {
           if (!settings.memory.nests_scans) stack_products(function);
         }},
    Pass{"shard-optimizer", "Give each replica a part of the optimizer's state, or of the parameters too",
         nullptr, shard},
    Pass{"place-on-host", "Mark the state that is to lie in host memory", nullptr, place_on_host},
    Pass{"trace-nan", "Check each op for the first NaN, if that is asked for",
         [](ir::Function& function, const Settings& settings) {
           if (settings.options.trace_nan) trace_nan(function);
         }},
    Pass{"lower", "Replace composites and strided input gradients with primitives", lower},
    // The bodies of related composites, such as softmax and cross entropy, have much in common.
    Pass{"resimplify", "Simplify again", for_any_target<simplify>},
    Pass{"retest-masks", "Find a ReLU's mask from a norm's input, where that saves reading its result",
         [](ir::Function& function, const Settings& settings) {
           if (settings.traits.is_bound_by_memory) retest_masks(function);
         }},
    // No simplification after this: it would merge recomputed values again, or merge away a guard.
    Pass{"recompute-checkpoints", "Compute a checkpoint's values again for their later uses",
         for_any_target<recompute_checkpoints>},
    Pass{"commit", "Make every update depend on every check", for_any_target<commit>},
    Pass{"touch-rows", "Update only those rows of a large table that its gradient reaches",
         [](ir::Function& function, const Settings& settings) {
           compute_touched_rows(function, settings.traits);
         }},
};

constexpr std::array kFusion{
    Pass{"chunk", "Work on the largest values chunk by chunk", chunk},
    Pass{"bands", "Convolve large images band by band, if memory is tight", cut_into_bands},
    Pass{"mix-precision", "Compute in f32, and round to bf16 or f16 where the program or the precision says",
         mix_precision},
    Pass{"narrow-gathers", "Round a parameter's parts before they are gathered",
         for_any_target<narrow_gathers>},
    // After chunking, which can follow an axis through a convolution but not through its tiles.
    Pass{"winograd", "Do convolutions with fewer products, where that is faster", use_winograd},
    Pass{"choose-layouts", "Choose the order of each value's axes in memory",
         [](ir::Function& function, const Settings& settings) { choose_layouts(function, settings.traits); }},
    Pass{"split-reductions", "Cut long reductions into parallel parts",
         [](ir::Function& function, const Settings& settings) {
           split_reductions(function, settings.traits);
         }},
    Pass{"fuse", "Choose the values to store, and fuse the rest into their users",
         [](ir::Function& function, const Settings& settings) { fuse(function, settings.traits); }},
    Pass{"defer-late", "Move the work on late inputs and state behind their pauses",
         for_any_target<defer_late>},
    Pass{"bucket", "Merge collectives, and start each as early as it can", bucket_collectives},
    Pass{"copy-host-state", "Copy state in from the host and back", nullptr, copy_host_state},
};

constexpr std::array kOrdering{
    Pass{"schedule", "Order the stored values, and recompute some, to save memory", schedule},
};

constexpr std::array kPhases{&kLoweringPhase, &kFusionPhase, &kOrderingPhase};

void run_unverified(const Pass& pass, ir::Module& module, const Settings& settings) {
  const Activity activity(pass.name);
  if (pass.run_on_module != nullptr) {
    pass.run_on_module(module, settings);
  } else {
    for (const auto& function : module.functions) pass.run(*function, settings);
  }
}

}  // namespace

const Phase kLoweringPhase{"lowering", kLowering};
const Phase kFusionPhase{"fusion", kFusion};
const Phase kOrderingPhase{"ordering", kOrdering};

std::vector<Pass> pipeline() {
  std::vector<Pass> passes;
  for (const Phase* phase : kPhases) passes.insert(passes.end(), phase->passes.begin(), phase->passes.end());
  return passes;
}

void run_pass(const Pass& pass, ir::Module& module, const Settings& settings) {
  run_unverified(pass, module, settings);
  verify_result(fmt::format("the {} pass", pass.name), module);
}

void run_phase(const Phase& phase, ir::Module& module, const Settings& settings) {
  const Activity activity(phase.name);
  for (const Pass& pass : phase.passes) run_unverified(pass, module, settings);
}

void verify_result(std::string_view maker, const ir::Module& module) {
  const Activity activity("verify");
  try {
    ir::verify(module);
  } catch (const UserError& error) {
    internal_error("{} made invalid IR: {}", maker, error.what());
  }
}

void run_pipeline(ir::Module& module, const Settings& settings) {
  for (const Phase* phase : kPhases) run_phase(*phase, module, settings);
  verify_result("the pipeline", module);
}

void run_through(std::string_view last, ir::Module& module, const Settings& settings) {
  for (const Pass& pass : pipeline()) {
    run_pass(pass, module, settings);
    if (pass.name == last) return;
  }
}

}  // namespace gradplan::passes

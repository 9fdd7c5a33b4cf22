#include "passes/padding/pad_axes.h"

#include <array>
#include <unordered_set>

#include "ir/axes.h"
#include "ir/moments.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/padding/rules.h"
#include "passes/pipeline.h"
#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// They weigh sizes, and so may treat the samples differently.
constexpr std::array<std::string_view, 3> kOptionalPasses{"forward-writes", "roll-loops", "reassociate"};

/// The body of `moments` depends on its sizes, and this one does not.
Values body_for_any_size(const Op& op, const Values& operands) {
  const Ints axes = op.is(kMoments) ? op.attributes.ints("axes") : Ints{};
  if (axes.size() < 2 || axes[0] != 0) return op.def->body(op, operands);
  const Moments found = moments_in_parts(operands[0], {0}, {axes.begin() + 1, axes.end()});
  return {found.mean, found.variance};
}

/// Opens, in every sample, the composites that have no rule of their own. Their bodies may hold more.
Samples with_composites_opened(const Module& module) {
  std::vector<Function*> functions;
  functions.reserve(module.functions.size());
  for (const auto& function : module.functions) functions.push_back(function.get());
  while (true) {
    Samples samples(functions);
    std::unordered_set<const Op*> opened;
    for (const Op* op : all_ops(functions[0]->body)) {
      if (op->def->body && samples.has_varying_shapes(*op) && !is_padded_whole(*op, samples))
        opened.insert(samples.peers(*op).begin(), samples.peers(*op).end());
    }
    if (opened.empty()) return samples;
    for (Function* function : functions) {
      rewrite(*function, [&](Rewriter&, const Op& old, const Values& operands) {
        return opened.contains(&old) ? std::optional(body_for_any_size(old, operands)) : std::nullopt;
      });
    }
  }
}

/// A mask before differentiation would not keep a NaN in the padding out of the gradients.
Module differentiated(const Module& samples, const Settings& settings, bool rewrites) {
  Module module{.state = samples.state, .functions = {}};
  for (const auto& sample : samples.functions) module.functions.push_back(clone(*sample));
  for (const Pass& pass : kLoweringPhase.passes) {
    if (rewrites || !contains(kOptionalPasses, pass.name))
      run_phase({"samples", {&pass, 1}}, module, settings);
    if (pass.name == "differentiate") break;
  }
  return module;
}

PaddedFunction pad(Module module, const std::vector<VaryingSize>& sizes) {
  const Activity activity("pad-axes");
  std::vector<PaddedPort> ports = apply_padding(*module.functions[0], with_composites_opened(module), sizes);
  module.functions.resize(1);
  verify_result("the pad-axes pass", module);
  return {std::move(module.functions[0]), std::move(ports)};
}

}  // namespace

void compare_samples(const Module& samples, const Settings& settings) {
  with_composites_opened(differentiated(samples, settings, false));
}

PaddedFunction pad_axes(const Module& samples, const std::vector<VaryingSize>& sizes,
                        const Settings& settings) {
  user_check(!settings.options.trace_nan, "trace_nan needs exact shapes, since padding may hold NaN");
  try {
    return pad(differentiated(samples, settings, true), sizes);
  } catch (const TooFewSamples&) {
    throw;
  } catch (const UserError&) {
    return pad(differentiated(samples, settings, false), sizes);
  }
}

}  // namespace gradplan::passes

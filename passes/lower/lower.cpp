#include "passes/lower/lower.h"

#include "ir/attention.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/lower/attention_parts.h"
#include "passes/lower/batch_moments.h"
#include "passes/lower/causal_bands.h"
#include "passes/lower/control_flow.h"
#include "passes/lower/strided_convolution.h"
#include "passes/lower/thin_products.h"

namespace gradplan::passes {

using namespace ir;

void lower(Function& function, const Settings& settings) {
  const TargetTraits& traits = settings.traits;
  // As a folder it also sees the composites that a body builds.
  rewrite_in_place(function, {}, [&](const Op& op) -> std::optional<Values> {
    Builder& builder = *function.builder;
    user_check(!op.is(kGrad), op.location, "grad: run the differentiate pass first");
    if (traits.has_attention_kernels && fits_attention_kernels(op))
      return op.is(kAttentionPart) ? std::nullopt : std::optional(as_attention_parts(op));
    if (traits.reduces_in_two_launches && op.is(kMoments)) {
      if (std::optional<Values> results = moments_in_one_pass(op, settings)) return results;
      if (std::optional<Values> results = moments_in_more_parts(op, traits)) return results;
    }
    if (std::optional<Values> bands = in_causal_bands(op, settings)) return bands;
    if (op.def->body) return op.def->body(op, op.operands);
    if (op.is(kCond)) return flatten_cond(builder, op);
    if (is_loop(op)) return hoist_checks(builder, op);
    if (const Value sums = op.is(kDot) ? as_elementwise(op) : Value()) return Values{sums};
    if (op.is(kConvInputGrad)) {
      if (const Value dense = remove_stride(op)) return Values{dense};
    }
    if (traits.reads_operands_unpacked && (op.is(kConv) || op.is(kConvInputGrad))) {
      const Value weight = with_channels_innermost(op.operands[1]);
      if (weight != op.operands[1]) return builder.add_like(op, {op.operands[0], weight});
    }
    return std::nullopt;
  });
}

}  // namespace gradplan::passes

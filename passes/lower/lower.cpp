#include "passes/lower/lower.h"

#include "ir/ops.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/lower/control_flow.h"
#include "passes/lower/strided_convolution.h"
#include "passes/lower/thin_products.h"

namespace gradplan::passes {

using namespace ir;

void lower(Function& function) {
  Rewriter rewriter(function);
  // As a folder it also sees the composites that a body builds.
  rewriter.builder().folder = [&builder = rewriter.builder()](const Op& op) -> std::optional<Values> {
    user_check(!op.is(kGrad), op.location, "grad: run the differentiate pass first");
    if (op.def->body) return op.def->body(op, op.operands);
    if (op.is(kCond)) return flatten_cond(builder, op);
    if (is_loop(op)) return hoist_checks(builder, op);
    if (const Value sums = op.is(kDot) ? as_elementwise(op) : Value()) return Values{sums};
    if (op.is(kConvInputGrad)) {
      if (const Value dense = remove_stride(op)) return Values{dense};
    }
    return std::nullopt;
  };
  for (const auto& old : rewriter.old_body()) rewriter.rewrite(*old);
  remove_dead_ops(function);
}

}  // namespace gradplan::passes

#include "passes/lower/attention_parts.h"

#include <algorithm>

#include "ir/attention.h"
#include "passes/lower/mask_bands.h"

namespace gradplan::passes {

using namespace ir;

bool fits_attention_kernels(const Op& op) {
  constexpr int64_t kMaxWidth = 128;
  if (!op.is(kAttention) && !op.is(kAttentionGrad) && !op.is(kAttentionPart)) return false;
  const Scoring scoring = scoring_of(op, op.operands);
  const size_t matrices = op.operands.size() - (scoring.mask ? 1 : 0) - (scoring.kept ? 1 : 0);
  return op.type().dtype != DType::f64 &&
         std::ranges::all_of(std::span(op.operands).first(matrices), [](Value x) {
           const int64_t rows = x.shape()[x.rank() - 2];
           return x.shape().back() <= kMaxWidth && rows > 1 && rows <= INT32_MAX / 2;
         });
}

Values as_attention_parts(const Op& op) {
  Scoring scoring = scoring_of(op, op.operands);
  // The walks can then skip the steps that the mask hides anyway.
  scoring.causal |= scoring.mask && open_band(scoring.mask).high <= 0;
  AttentionOperands in{.query = op.operands[0], .key = op.operands[1], .value = op.operands[2]};
  in.norm = attention_part(AttentionPart::norm, in, {scoring.mask, scoring.causal, scoring.scale});
  const Value result = attention_part(AttentionPart::output, in, scoring);
  if (op.is(kAttention)) return {result};
  in.cotangent = op.operands[3];
  Shape column = result.shape();
  column.back() = 1;
  in.overlap = reshape(reduce_sum(result * in.cotangent, {result.rank() - 1}), column);
  return {attention_part(AttentionPart::query_grad, in, scoring),
          attention_part(AttentionPart::key_grad, in, scoring),
          attention_part(AttentionPart::value_grad, in, scoring)};
}

}  // namespace gradplan::passes

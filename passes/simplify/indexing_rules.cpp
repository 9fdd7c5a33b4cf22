#include "ir/axes.h"
#include "ir/indexing.h"
#include "passes/simplify/rules.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// One update to each line is a comparison, which fuses into its users where a scatter would be stored.
Value scatter_one(const Op& op) {
  const Value x = op.operands[0];
  const int64_t axis = op.attributes.integer("axis");
  const auto along_line = [&](Value single) {
    return spread(reshape(single, pick(x.shape(), other_axes(x.rank(), {axis}))), x.shape(), {axis});
  };
  const Value positions = iota(x.builder(), {DType::i64, x.shape()}, axis);
  const Value hit = eq(positions, along_line(convert(op.operands[1], DType::i64)));
  const Value update = along_line(op.operands[2]);
  const OpDef* combine = scatter_combiner(op);
  return select(hit, combine != nullptr ? binary(*combine, x, update) : update, x);
}

}  // namespace

Value simplify_indexing(const Op& op) {
  const Value x = op.operands[0];
  // Not for other constants: a bad index reads zero.
  if (op.is(kGather)) return is_constant(x, 0) ? constant(x.builder(), op.type(), 0.0) : Value();
  if (op.is(kScatterAdd) && is_constant(op.operands[2], 0)) return x;
  if (x.is(kConstant) && op.operands[1].shape()[op.attributes.integer("axis")] == 1) return scatter_one(op);
  return {};
}

}  // namespace gradplan::passes

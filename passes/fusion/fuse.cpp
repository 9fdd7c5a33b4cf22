#include "passes/fusion/fuse.h"

#include "ir/ops.h"
#include "ir/rewriter.h"
#include "passes/fusion/storage.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// Builds the region for `root`: it and the unstored values that it depends on.
Value build_region(Rewriter& rewriter, Value root, const ValueSet& stored) {
  Builder& builder = rewriter.builder();
  ValueMap<Value> copies;
  const std::function<Value(Value)> copy = [&](Value value) {
    if (value != root && stored.contains(value)) return rewriter[value];
    if (copies.contains(value)) return copies[value];
    Values operands;
    for (const Value operand : value.op().operands) operands.push_back(copy(operand));
    builder.location = value.op().location;
    const Value result = builder.add_like(value.op(), std::move(operands))[0];
    if (value != root) result->name = value->name;
    return copies[value] = result;
  };
  builder.location = root.op().location;
  const Value fused = builder.add_with_region(kFused, [&] { return Values{copy(root)}; })[0];
  fused->name = root->name;
  fused->layout = root->layout;
  return fused;
}

}  // namespace

void fuse(Function& function) {
  for (const auto& op : function.body) {
    const bool lowered = op->def->kind != OpKind::composite && op->def->kind != OpKind::structure;
    user_check(lowered, op->location, "{}: run the differentiate, simplify and lower passes first",
               op->def->name);
  }
  const ValueSet stored = choose_stored_values(function);
  Rewriter rewriter(function);
  Builder& builder = rewriter.builder();
  ValueSet claimed;
  Value status;
  // An effect's value is computed straight into the user's memory, so two effects cannot share one.
  const auto claim = [&](Value value) {
    if (value.is(kFused) && value->layout.empty() && claimed.insert(value).second) return value;
    return builder.add_with_region(kFused, [&] { return Values{value}; })[0];
  };
  for (const auto& op : rewriter.old_body()) {
    builder.location = op->location;
    if (op->is(kReport)) {
      if (!status) status = claim(rewriter[op->operands[0]]);
      builder.add_like(*op, {status});
    } else if (op->is(kOutput) || op->is(kWrite)) {
      builder.add_like(*op, {claim(rewriter[op->operands[0]])});
    } else if (op->is(kInput) || op->is(kRead) || op->is(kCheck)) {
      rewriter.rewrite(*op);
    } else if (stored.contains(op->result())) {
      rewriter.replace(op->result(), build_region(rewriter, op->result(), stored));
    }
  }
  remove_dead_ops(function);
}

}  // namespace gradplan::passes

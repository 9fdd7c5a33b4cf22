#include "passes/fusion/fuse.h"

#include "ir/attention.h"
#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/non_finite.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/fusion/storage.h"
#include "support/compile_monitor.h"

namespace gradplan::passes {
namespace {

using namespace ir;

class Fuser {
 public:
  Fuser(Rewriter& rewriter, const Function& function, IdSet stored)
      : rewriter_(rewriter),
        builder_(rewriter.builder()),
        stored_(std::move(stored)),
        copies_(function),
        deadlines_(rewriter.old_body()) {}

  void fuse(const Op& op) {
    stop_if_cancelled();
    builder_.location = op.location;
    if (op.is(kReport)) {
      if (!status_) status_ = claim(op.operands[0]);
      builder_.add_like(op, {status_});
    } else if (op.is(kWrite) && deadlines_[op.operands[0].op()] > 0) {
      // What a pause needs is computed before any state may be written.
      builder_.add_like(op, {copy_of(rewriter_[op.operands[0]])});
    } else if (op.is(kOutput) || op.is(kWrite) || op.is(kPause)) {
      Values operands = op.operands;
      for (Value& operand : operands) operand = claim(operand);
      builder_.add_like(op, std::move(operands));
    } else if (is_loop(op)) {
      rewriter_.rewrite(op, [&](Rewriter&, const Op&, const Values& operands) {
        return builder_.add_with_regions(*op.def, {[&] { return fuse_body(op); }}, operands, op.attributes);
      });
    } else if (op.is(kInput) || op.is(kRead) || op.is(kTensor) || is_data_check(op) ||
               op.is(kCheckNonFinite) || op.is(kForget) || op.is(kArgument) || is_collective(op)) {
      rewriter_.rewrite(op);
    } else if (!op.is(kYield) && stored_.contains(op.result())) {
      rewriter_.replace(op.result(), build_region(op.result()));
    }
  }

 private:
  Values fuse_body(const Op& scan) {
    for (const auto& op : scan.regions[0]) fuse(*op);
    Values yielded = yielded_by(scan.regions[0]);
    for (int64_t i = 0; i < std::ssize(yielded); ++i) {
      yielded[i] = i < scan.attributes.integer("carried") ? claim(yielded[i]) : rewriter_[yielded[i]];
    }
    return yielded;
  }

  /// An output, an update or a carried value is computed straight into its place, so no two can share a
  /// value.
  Value claim(Value old) {
    const Value value = rewriter_[old];
    if (const auto found = unclaimed_.find(value);
        found != unclaimed_.end() && found->second == &builder_.block()) {
      unclaimed_.erase(found);
      return value;
    }
    return copy_of(value);
  }

  Value copy_of(Value value) {
    return builder_.add_with_regions(kFused, {[&] { return Values{value}; }})[0];
  }

  /// `value` in the region of `root`, with the unstored values that it depends on.
  Value copy_into_region(Value value, Value root) {
    if (value != root && stored_.contains(value)) return rewriter_[value];
    if (copies_[value].root == root) return copies_[value].value;
    Values operands = value.op().operands;
    for (Value& operand : operands) operand = copy_into_region(operand, root);
    builder_.location = value.op().location;
    const Value result = builder_.add_like(value.op(), std::move(operands))[0];
    if (value != root) result->name = value->name;
    result->is_recomputed = value->is_recomputed;
    copies_[value] = {root, result};
    return result;
  }

  Value build_region(Value root) {
    const Value fused =
        builder_.add_with_regions(kFused, {[&] { return Values{copy_into_region(root, root)}; }})[0];
    fused->name = root->name;
    fused->layout = root->layout;
    fused->is_recomputed = root->is_recomputed;
    if (fused->layout.empty()) unclaimed_[fused] = &builder_.block();
    return fused;
  }

  /// An old value's latest copy, and the stored value whose region that is in.
  struct Copy {
    Value root;
    Value value;
  };

  Rewriter& rewriter_;
  Builder& builder_;
  IdSet stored_;
  IdTable<Copy> copies_;
  Deadlines deadlines_;
  ValueMap<const Block*> unclaimed_;
  Value status_;
};

}  // namespace

void fuse(Function& function, const TargetTraits& traits) {
  for (const Op* op : all_ops(function.body)) {
    const bool lowered = (op->def->kind != OpKind::composite || op->is(kAttentionPart)) &&
                         (op->def->kind != OpKind::structure || is_loop(*op));
    user_check(lowered, op->location, "{}: run the differentiate, simplify and lower passes first",
               op->def->name);
  }
  IdSet stored = choose_stored_values(function, traits);
  Rewriter rewriter(function);
  Fuser fuser(rewriter, function, std::move(stored));
  for (const auto& op : rewriter.old_body()) fuser.fuse(*op);
  remove_dead_ops(function);
}

}  // namespace gradplan::passes

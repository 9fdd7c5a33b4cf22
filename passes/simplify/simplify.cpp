#include "passes/simplify/simplify.h"

#include <algorithm>
#include <memory_resource>

#include "ir/axes.h"
#include "ir/collectives.h"
#include "ir/conditions.h"
#include "ir/ops.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/simplify/equal_scans.h"
#include "passes/simplify/prune_scans.h"
#include "passes/simplify/rules.h"

namespace gradplan::passes {
namespace {

using namespace ir;

bool is_commutative(const Op& op) {
  return op.is(kAdd) || op.is(kMul) || op.is(kEq) || op.is(kNe) || op.is(kAnd) || op.is(kOr) || op.is(kXor);
}

/// Makes `key` equal for two ops exactly if they compute the same thing.
void write_identity(const Op& op, std::string& key) {
  key = op.def->name;
  append_key(key, std::ssize(op.operands));
  const bool swaps = is_commutative(op) && op.operands[0]->id > op.operands[1]->id;
  for (size_t i = 0; i < op.operands.size(); ++i)
    append_key(key, int64_t{op.operands[swaps ? 1 - i : i]->id});
  for (const AttributeSpec& spec : op.def->attributes) append_key(key, op.attributes.at(spec.name));
  if (!op.def->declares_type) return;
  key += static_cast<char>(op.type().dtype);
  append_key(key, op.type().shape);
}

Value apply_rules(const Op& op) {
  switch (op.def->kind) {
    case OpKind::elementwise: return simplify_elementwise(op);
    case OpKind::movement:
    case OpKind::reduction:
    case OpKind::contraction: return simplify_linear(op);
    default:
      return op.is(kStopGradient) || op.is(kVariable) || op.is(kWithGradientOf) ||
                     op.is(kParameterGradient) || op.is(kUnshared)
                 ? op.operands[0]
                 : Value();
  }
}

std::optional<Values> drop_custom_backward(const Op& old, const Values& operands) {
  user_check(!old.is(kGrad) && !old.is(kFused) && !old.is(kCheckpoint), old.location,
             "{}: run the differentiate pass first", old.def->name);
  return old.is(kCustomVjp) ? std::optional(operands) : std::nullopt;
}

/// Merges equal ops, and applies the rules to the others.
class Simplifier {
 public:
  explicit Simplifier(const Function& function) : function_(function), built_(function.ids, &memory_) {}

  std::optional<Values> operator()(const Op& op) {
    if (op.is(kCheckCondition) && is_constant(op.operands[0], 0)) return Values();
    if (op.def->is_pinned() || !op.regions.empty()) return std::nullopt;
    write_identity(op, key_);
    // The rules build other ops, which leaves this reference valid.
    Built& built = built_[std::pmr::string(key_, &memory_)];
    const std::span<const Block* const> blocks = function_.builder->open_blocks();
    // A region makes its own constants and broadcasts: to capture one could get it stored.
    const bool is_free = op.is(kConstant) || op.is(kIota) || op.is(kBroadcast);
    if (contains(is_free ? blocks.last(1) : blocks, built.block))
      return built.simpler ? Values{built.simpler} : built.op->all_results();
    const Block* const block = blocks.back();
    const Value simpler = apply_rules(op);
    built = {simpler, simpler ? nullptr : &op, block};
    return simpler ? std::optional(Values{simpler}) : std::nullopt;
  }

 private:
  /// An op was either replaced by a simpler value, or kept.
  struct Built {
    Value simpler;
    const Op* op = nullptr;
    const Block* block = nullptr;  ///< It is in scope while this is open.
  };

  const Function& function_;
  std::string key_;
  std::pmr::monotonic_buffer_resource memory_;
  std::pmr::unordered_map<std::pmr::string, Built> built_;
};

}  // namespace

void simplify(Function& function) {
  Simplifier simplifier(function);
  EqualScans scans;
  const Rewriter::Rule rule = [&](Rewriter& rewriter, const Op& old,
                                  const Values& operands) -> std::optional<Values> {
    if (!old.is(kScan) || old.results.empty()) return drop_custom_backward(old, operands);
    return scans.first_like(rewriter.copy(old, operands, rule).front().op()).all_results();
  };
  rewrite_in_place(function, rule, std::ref(simplifier));
  prune_scans(function);
}

}  // namespace gradplan::passes

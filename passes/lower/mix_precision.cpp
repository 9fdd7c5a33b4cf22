#include "passes/lower/mix_precision.h"

#include <algorithm>
#include <unordered_set>

#include "ir/attention.h"
#include "ir/axes.h"
#include "ir/mix.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/fusion/storage.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// A smaller result stays in cache, so rounding it would save nothing.
constexpr int64_t kMinRoundedBytes = int64_t{1} << 20;
// A slice is rounded by itself if it is less than this share of its operand.
constexpr int64_t kMaxSliceShare = 4;

/// Whether rounding the op's operand serves as well as rounding its result, and serves other views too.
bool rounds_through(const Op& op) {
  if (op.is(kMix)) return op.attributes.ints("axes").empty();
  return is_view(op) && op.operands[0].type().elements() <= kMaxSliceShare * op.type().elements();
}

Value viewed_by(Value x) { return rounds_through(x.op()) ? viewed_by(x.op().operands[0]) : x; }

class Mixer {
 public:
  Mixer(Function& function, const Settings& settings) : function_(function), settings_(settings) {}

  void run() {
    const std::vector<Op*> ops = all_ops(function_.body);
    for (const Op* op : ops) {
      for (const Value operand : op->operands) users_[operand].push_back(op);
      for (Result& result : op->results) {
        if (result.type.dtype != DType::bf16) continue;
        was_narrow_.insert(Value(&result));
        result.type.dtype = DType::f32;
      }
    }
    for (const Op* op : ops) {
      if (is_product(*op) && settings_.traits.has_tensor_cores) choose_rounding(*op);
    }
    if (was_narrow_.empty() && rounded_products_.empty()) return;
    Rewriter rewriter(function_);
    builder_ = &rewriter.builder();
    for (const auto& op : rewriter.old_body()) rewriter.rewrite(*op, rule_);
    remove_dead_ops(function_);
  }

 private:
  void choose_rounding(const Op& product) {
    const bool is_allowed =
        settings_.precision.products == Precision::bf16 && product.type().dtype == DType::f32;
    if (!is_allowed && !was_narrow_.contains(product.result())) return;
    rounded_products_.insert(&product);
    int64_t smallest = INT64_MAX;
    for (const Value factor : factors_of(product)) {
      factor_sources_.insert(viewed_by(factor));
      smallest = std::min(smallest, factor.type().elements());
    }
    // A result that is smaller than both operands is a weight's gradient, which is worth its bits.
    const TensorType& type = product.type();
    if (type.elements() < smallest || (type.bytes() < kMinRoundedBytes && !settings_.forces_rewrites)) return;
    if (product.is(kAttentionPart) && part_of(product) == AttentionPart::norm) return;
    const std::vector<const Op*>& users = users_[product.result()];
    const bool has_bias = users.size() == 1 && users[0]->is(kAdd) && users[0]->operands[1].is(kBroadcast);
    if (has_bias && product.is(kDot)) factor_sources_.insert(users[0]->operands[1].op().operands[0]);
    rounded_results_.insert(has_bias ? users[0]->result() : product.result());
  }

  std::optional<Values> rebuild(Rewriter& rewriter, const Op& old, Values operands) {
    if ((old.is(kOutput) || old.is(kWrite)) && was_narrow_.contains(old.operands[0]))
      operands[0] = narrow_copy(operands[0]);
    Values results = old.results.size() == 1 ? Values{rebuild_value(rewriter, old, operands)}
                                             : rewriter.copy(old, operands, rule_);
    for (size_t i = 0; i < results.size() && !old.is(kArgument); ++i) {
      // Rounding a value where it is made keeps that out of the loops that use it.
      if (factor_sources_.contains(old.result(i))) narrow_copy(results[i]);
    }
    return results;
  }

  Value rebuild_value(Rewriter& rewriter, const Op& old, Values operands) {
    const bool was_narrow = was_narrow_.contains(old.result());
    if (was_narrow && (old.is(kInput) || old.is(kRead)))
      return widened(
          builder_->add(*old.def, {}, old.attributes, TensorType{DType::bf16, old.type().shape})[0]);
    if (old.is(kConvert)) {
      const Value converted = convert(operands[0], old.type().dtype);
      return was_narrow ? widened(narrow_copy(converted)) : converted;
    }
    for (size_t i = 0; is_product(old) && i < operands.size(); ++i) {
      if (!contains(factors_of(old), old.operands[i])) continue;
      operands[i] =
          rounded_products_.contains(&old) ? widened(narrow_copy(operands[i])) : unrounded(operands[i]);
    }
    const bool is_rounded = rounded_results_.contains(old.result());
    // A library adds only a bias of the result's type.
    if (is_rounded && old.is(kAdd) && old.operands[0].is(kDot) && operands[1].is(kBroadcast))
      operands[1] = like(operands[1].op(), widened(narrow_copy(operands[1].op().operands[0])));
    const Value result = rewriter.copy(old, operands, rule_)[0];
    result->name = result->name.empty() ? old.result()->name : result->name;
    return is_rounded ? widened(narrow_copy(result)) : result;
  }

  static Value widened(Value narrow) { return convert(narrow, DType::f32); }

  Value like(const Op& op, Value operand) {
    const TensorType type{operand.dtype(), op.type().shape};
    return builder_->add(*op.def, {operand}, op.attributes,
                         op.def->declares_type ? std::optional(type) : std::nullopt)[0];
  }

  Value narrow_copy(Value x) {
    if (unwidened(x) != x) return unwidened(x);
    if (const auto known = copies_.find(x);
        known != copies_.end() && contains(builder_->open_blocks(), known->second.second))
      return known->second.first;
    const Value copy =
        rounds_through(x.op()) ? like(x.op(), narrow_copy(x.op().operands[0])) : convert(x, DType::bf16);
    copy->name = x->name;
    copies_[x] = {copy, &builder_->block()};
    return copy;
  }

  /// With no tensor cores, rounding a product's operand would only cost a copy.
  Value unrounded(Value x) {
    const Value narrow = unwidened(viewed_by(x));
    if (settings_.traits.has_tensor_cores || narrow.dtype() != DType::bf16 || !narrow.is(kConvert)) return x;
    return rounds_through(x.op()) ? like(x.op(), unrounded(x.op().operands[0])) : narrow.op().operands[0];
  }

  Function& function_;
  const Settings& settings_;
  Builder* builder_ = nullptr;
  const Rewriter::Rule rule_ = std::bind_front(&Mixer::rebuild, this);
  // Of the old function.
  ValueMap<std::vector<const Op*>> users_;
  ValueSet was_narrow_;
  ValueSet factor_sources_;
  ValueSet rounded_results_;
  std::unordered_set<const Op*> rounded_products_;
  /// Of the new one: each value's bf16 copy, which is in scope while its block is open.
  ValueMap<std::pair<Value, const Block*>> copies_;
};

}  // namespace

void mix_precision(Function& function, const Settings& settings) { Mixer(function, settings).run(); }

bool is_product(const Op& op) { return op.def->kind == OpKind::contraction || op.is(kAttentionPart); }

Values factors_of(const Op& product) {
  if (!product.is(kAttentionPart)) return product.operands;
  const AttentionOperands in = attention_operands(product, product.operands);
  Values factors{in.query, in.key, in.value, in.cotangent};
  std::erase(factors, Value());
  return factors;
}

Value unwidened(Value x) {
  const bool widens = x.is(kConvert) && x.dtype() == DType::f32 && x.op().operands[0].dtype() == DType::bf16;
  return widens ? x.op().operands[0] : x;
}

}  // namespace gradplan::passes

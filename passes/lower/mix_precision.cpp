#include "passes/lower/mix_precision.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "ir/attention.h"
#include "ir/axes.h"
#include "ir/mix.h"
#include "ir/pauses.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "passes/lower/narrow_values.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// A slice is rounded by itself if it is less than this share of its operand.
constexpr int64_t kMaxSliceShare = 4;

/// Whether rounding the op's operand serves as well as rounding its result, and serves other views too.
bool rounds_through(const Op& op) {
  if (op.is(kMix)) return op.attributes.ints("axes").empty();
  return is_view(op) && op.operands[0].type().elements() <= kMaxSliceShare * op.type().elements();
}

Value viewed_by(Value x) { return rounds_through(x.op()) ? viewed_by(x.op().operands[0]) : x; }

/// Such a result is worth its bits. A `dot`'s is known by being smaller than both operands.
bool is_weight_gradient(const Op& product, int64_t smallest_factor) {
  return product.is(kConvWeightGrad) || product.type().elements() < smallest_factor;
}

class Mixer {
 public:
  Mixer(Function& function, const Settings& settings) : function_(function), settings_(settings) {}

  void run() {
    const std::vector<Op*> ops = all_ops(function_.body);
    for (const Op* op : ops) {
      for (const Value operand : op->operands) {
        if (is_product(operand.op())) users_[operand].push_back(op);
      }
      for (Result& result : op->results) {
        if (!is_narrow(result.type.dtype)) continue;
        declared_[Value(&result)] = result.type.dtype;
        result.type.dtype = DType::f32;
      }
    }
    for (const Op* op : ops) {
      if (is_product(*op)) choose_rounding(*op);
    }
    if (declared_.empty() && factor_types_.empty()) return;
    if (!allowed_products_.empty())
      rounded_results_.merge(choose_narrow_values(function_, allowed_products_, settings_.traits));
    Rewriter rewriter(function_);
    builder_ = &rewriter.builder();
    for (const auto& op : rewriter.old_body()) rewriter.rewrite(*op, rule_);
    remove_dead_ops(function_);
  }

 private:
  /// The narrow type that a value of the old function had, if any.
  std::optional<DType> narrow_type_of(Value old) const {
    const auto found = declared_.find(old);
    return found != declared_.end() ? std::optional(found->second) : std::nullopt;
  }

  void choose_rounding(const Op& product) {
    const bool is_convolution = !product.is(kDot) && !product.is(kAttentionPart);
    const bool is_allowed = !settings_.traits.keeps_f32_products && product.type().dtype == DType::f32 &&
                            settings_.options.precision.of(is_convolution) == Precision::bf16;
    const std::optional<DType> declared = narrow_type_of(product.result());
    if (!is_allowed && !declared) return;
    const DType dtype = factor_types_[&product] = declared.value_or(DType::bf16);
    const bool is_norm = product.is(kAttentionPart) && part_of(product) == AttentionPart::norm;
    if (!declared && !is_norm) allowed_products_.insert(product.result());
    int64_t smallest = INT64_MAX;
    for (const Value factor : factors_of(product)) {
      factor_sources_[viewed_by(factor)] = dtype;
      smallest = std::min(smallest, factor.type().elements());
    }
    // An f16 result that the program does not round, such as attention's unscaled scores, might overflow.
    if (!settings_.traits.has_narrow_products || dtype == DType::f16) return;
    const TensorType& type = product.type();
    if (is_norm || is_weight_gradient(product, smallest) ||
        type.bytes() < settings_.traits.min_narrowed_bytes)
      return;
    const std::vector<const Op*>& users = users_[product.result()];
    const bool has_bias = users.size() == 1 && users[0]->is(kAdd) && users[0]->operands[1].is(kBroadcast);
    if (has_bias && product.is(kDot)) factor_sources_[users[0]->operands[1].op().operands[0]] = dtype;
    rounded_results_.insert(has_bias ? users[0]->result() : product.result());
  }

  std::optional<Values> rebuild(Rewriter& rewriter, const Op& old, Values operands) {
    if (old.is(kOutput) || old.is(kWrite) || (old.is(kPause) && value_at(old))) {
      if (const auto dtype = narrow_type_of(old.operands[0])) operands[0] = narrow_copy(operands[0], *dtype);
    }
    Values results = old.results.size() == 1 ? Values{rebuild_value(rewriter, old, operands)}
                                             : rewriter.copy(old, operands, rule_);
    for (size_t i = 0; i < results.size() && !old.is(kArgument); ++i) {
      // Rounding a value where it is made keeps that out of the loops that use it.
      if (const auto source = factor_sources_.find(old.result(i)); source != factor_sources_.end())
        narrow_copy(results[i], source->second);
    }
    return results;
  }

  Value rebuild_value(Rewriter& rewriter, const Op& old, Values operands) {
    const std::optional<DType> declared = narrow_type_of(old.result());
    if (declared && (old.is(kInput) || old.is(kRead)))
      return widened(builder_->add(*old.def, {}, old.attributes, TensorType{*declared, old.type().shape})[0]);
    if (old.is(kConvert))
      return rounded(convert(rounded(operands[0], narrow_type_of(old.operands[0])), old.type().dtype),
                     declared);
    if (const auto factors = factor_types_.find(&old); factors != factor_types_.end()) {
      for (size_t i = 0; i < operands.size(); ++i) {
        if (contains(factors_of(old), old.operands[i])) operands[i] = rounded(operands[i], factors->second);
      }
    }
    const bool is_rounded = rounded_results_.contains(old.result());
    // A library adds only a bias of the result's type.
    if (is_rounded && old.is(kAdd) && old.operands[0].is(kDot) && operands[1].is(kBroadcast))
      operands[1] = like(operands[1].op(), rounded(operands[1].op().operands[0], DType::bf16));
    const Value result = rewriter.copy(old, operands, rule_)[0];
    result->name = result->name.empty() ? old.result()->name : result->name;
    return is_rounded ? rounded(result, DType::bf16) : result;
  }

  static Value widened(Value narrow) { return convert(narrow, DType::f32); }

  /// An f32 value with no more bits than `dtype` has, if there is one.
  Value rounded(Value x, std::optional<DType> dtype) {
    if (!dtype || (unwidened(x) != x && unwidened(x).dtype() == *dtype)) return x;
    return widened(narrow_copy(x, *dtype));
  }

  Value like(const Op& op, Value operand) {
    const TensorType type{operand.dtype(), op.type().shape};
    return builder_->add(*op.def, {operand}, op.attributes,
                         op.def->declares_type ? std::optional(type) : std::nullopt)[0];
  }

  Value narrow_copy(Value x, DType dtype) {
    if (unwidened(x).dtype() == dtype) return unwidened(x);
    ValueMap<Copy>& copies = copies_[dtype];
    if (const auto known = copies.find(x);
        known != copies.end() && contains(builder_->open_blocks(), known->second.block))
      return known->second.value;
    const Value copy =
        rounds_through(x.op()) ? like(x.op(), narrow_copy(x.op().operands[0], dtype)) : convert(x, dtype);
    copy->name = x->name;
    copies[x] = {copy, &builder_->block()};
    return copy;
  }

  struct Copy {
    Value value;
    const Block* block = nullptr;  ///< The value is in scope while this is open.
  };

  Function& function_;
  const Settings& settings_;
  Builder* builder_ = nullptr;
  const Rewriter::Rule rule_ = std::bind_front(&Mixer::rebuild, this);
  // Of the old function.
  ValueMap<std::vector<const Op*>> users_;  ///< Of products.
  ValueMap<DType> declared_;
  ValueMap<DType> factor_sources_;
  ValueSet allowed_products_;  ///< Those that the precision rounds, and not the program.
  ValueSet rounded_results_;
  std::unordered_map<const Op*, DType> factor_types_;
  // Of the new one.
  std::map<DType, ValueMap<Copy>> copies_;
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
  const bool widens = x.is(kConvert) && x.dtype() == DType::f32 && is_narrow(x.op().operands[0].dtype());
  return widens ? x.op().operands[0] : x;
}

}  // namespace gradplan::passes

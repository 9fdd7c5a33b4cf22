#include "passes/lower/narrow_values.h"

#include <algorithm>
#include <ranges>

#include "ir/axes.h"
#include "ir/regions.h"
#include "passes/lower/mix_precision.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// What a value is to autocast. The composites are gone by now, so their steps have kinds of their own.
enum class Kind : uint8_t {
  wide,
  neutral,     ///< A number, or not a float. It has no say in a result's type.
  narrow,      ///< An operator's result in bf16.
  inner,       ///< Perhaps a step within an activation, such as GELU's tanh, which eager never rounds.
  channels,    ///< One f32 for each channel.
  deviations,  ///< The same, made from a square root as a batch norm's scale is.
  centered,    ///< A narrow value less `channels`.
  normalized,  ///< Narrow, and stays so through a batch norm's weight and bias.
};

bool is_any(const Op& op, std::initializer_list<const OpDef*> defs) { return contains(defs, op.def); }

/// Whether each of the op's results is one of its operands' elements, but for the sign.
bool is_exact(const Op& op) {
  return op.def->kind == OpKind::movement ||
         is_any(op, {&kNeg, &kAbs, &kSelect, &kMaximum, &kMinimum, &kReduceMax, &kReduceMin});
}

/// Any other reduction gives a statistic, such as a softmax's maximum.
bool is_pooling(const Op& reduction) {
  return is_any(reduction, {&kWindowSum, &kResample}) ||
         (!reduction.operands.empty() && reduction.operands[0].is(kWindow));
}

bool has_root(Value x) {
  if (x.is(kRsqrt) || x.is(kSqrt)) return true;
  return (x.is(kMul) || x.is(kDiv)) && std::ranges::any_of(x.op().operands, [](Value operand) {
           return operand.is(kRsqrt) || operand.is(kSqrt);
         });
}

class Inference {
 public:
  Inference(const Function& function, const ValueSet& products) : products_(products), kinds_(function) {
    for (const Op* op : all_ops(function.body)) {
      if (op->results.size() == 1) kinds_[op->result()] = infer(*op);
    }
  }

  Kind operator[](Value value) const { return kinds_[value]; }

 private:
  Kind infer(const Op& op) const {
    const Value value = op.result();
    if (products_.contains(value)) return Kind::narrow;
    if (!is_float(value.dtype()) || op.is(kConstant) || value.rank() == 0) return Kind::neutral;
    if (op.is(kAdd) && products_.contains(op.operands[0]) && op.operands[1].is(kBroadcast) &&
        op.operands[1].op().operands[0].rank() == 1)
      return Kind::narrow;
    if (op.is(kConvert))
      return kinds_[op.operands[0]] == Kind::neutral && op.operands[0].dtype() == DType::boolean
                 ? Kind::neutral
                 : Kind::wide;
    if (op.is(kBroadcast) && kinds_[op.operands[0]] == Kind::wide && op.attributes.ints("axes") == Ints{1})
      return has_root(op.operands[0]) ? Kind::deviations : Kind::channels;
    const bool pools = op.def->kind == OpKind::reduction && is_pooling(op);
    if (op.def->kind == OpKind::reduction && !pools) return Kind::wide;
    const bool activates = is_any(op, {&kTanh, &kLogistic, &kErf, &kSin, &kCos});
    if (!is_exact(op) && !pools && !activates && !is_any(op, {&kAdd, &kSub, &kMul, &kDiv})) return Kind::wide;
    const Kind kind = of_operands(op);
    return activates && kind == Kind::narrow ? Kind::inner : kind;
  }

  Kind of_operands(const Op& op) const {
    const auto has = [&](Kind kind) {
      return std::ranges::any_of(op.operands, [&](Value operand) { return kinds_[operand] == kind; });
    };
    if (has(Kind::wide)) return Kind::wide;
    if (has(Kind::channels) || has(Kind::deviations)) {
      if (has(Kind::normalized)) return op.is(kMul) ? Kind::normalized : Kind::narrow;
      if (!has(Kind::narrow) && !has(Kind::centered)) return Kind::wide;
      if (has(Kind::deviations)) return Kind::normalized;
      return op.is(kSub) ? Kind::centered : Kind::wide;
    }
    if (has(Kind::centered)) return Kind::wide;
    const bool has_narrow = has(Kind::narrow) || has(Kind::normalized);
    if (has(Kind::inner)) return has_narrow && op.is(kMul) ? Kind::narrow : Kind::inner;
    return has_narrow ? Kind::narrow : Kind::neutral;
  }

  const ValueSet& products_;
  IdTable<Kind> kinds_;
};

}  // namespace

ValueSet choose_narrow_values(const Function& function, const ValueSet& products,
                              const TargetTraits& traits) {
  const Inference kinds(function, products);
  const IdSet stored = choose_stored_values(function, traits);
  // What reaches no product is a loss or a parameter's gradient, which autocast sums in f32.
  IdSet reaches_product;
  IdSet factors;
  ValueSet rounded;
  const std::vector<Op*> ops = all_ops(function.body);
  for (const Op* op : std::views::reverse(ops)) {
    const bool reaches =
        std::ranges::any_of(op->all_results(), [&](Value x) { return reaches_product.contains(x); });
    if (!reaches && !is_product(*op)) continue;
    for (const Value operand : op->operands) {
      reaches_product.insert(operand);
      if (is_product(*op) || (is_view(*op) && factors.contains(op->result()))) factors.insert(operand);
    }
    const Value value = op->result();
    const Kind kind = kinds[value];
    const bool is_result =
        kind == Kind::narrow || kind == Kind::normalized || (kind == Kind::inner && factors.contains(value));
    if (is_result && !is_product(*op) && stored.contains(value) &&
        value.type().bytes() >= traits.min_narrowed_bytes)
      rounded.insert(value);
    // A maximum's gradient looks for it among its operands, so those must be rounded alike.
    if (!rounded.contains(value) || !is_exact(*op)) continue;
    if (!stored.contains(value)) rounded.erase(value);
    for (const Value operand : op->operands) {
      if (kinds[operand] != Kind::neutral) rounded.insert(operand);
    }
  }
  return rounded;
}

}  // namespace gradplan::passes

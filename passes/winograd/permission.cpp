#include "passes/winograd/permission.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "ir/axes.h"
#include "ir/regions.h"

namespace gradplan::passes {
namespace {

using namespace ir;
using ValueSet = std::unordered_set<Value, Value::Hash>;

/// With fewer terms, a ReLU may leave a weight's gradient exactly zero by chance, and Adam would make a full
/// step of the rounding error in its place.
constexpr int64_t kMinTermsPerTap = 64;

/// What decides how a value varies from place to place. A result has the last of its operands' origins.
enum class Origin : uint8_t {
  uniform,  ///< Constants and random draws.
  learned,  ///< Parameters, and whatever has been normalized.
  raw,      ///< Inputs, buffers and tables, which may hold masks, outliers and a NaN here and there.
};

bool is_convolution(const Op& op) { return op.is(kConv) || op.is(kConvInputGrad); }

bool covers_image(const Ints& axes, Value x) {
  return x.rank() >= 4 && contains(axes, x.rank() - 2) && contains(axes, x.rank() - 1);
}

/// Whether it is the same all over each image.
bool is_flat(Value x) {
  if (x.is(kConstant)) return true;
  return x.is(kBroadcast) && x.rank() >= 4 &&
         std::ranges::all_of(x.op().attributes.ints("axes"),
                             [&](int64_t axis) { return axis < x.rank() - 2; });
}

bool sums_images(const Op& op) {
  return (op.is(kMoments) || op.is(kReduceSum)) && covers_image(op.attributes.ints("axes"), op.operands[0]);
}

/// Whether `flat` is computed, by way of small tensors, from the variances of the images `x` or from their
/// means.
bool follows_statistic(Value flat, Value x, bool variance) {
  if (!is_flat(flat)) return false;
  ValueSet seen;
  for (Values pending = flat.op().operands; !pending.empty();) {
    const Op& op = pending.back().op();
    const bool is_variance = op.is(kMoments) && pending.back() == op.result(1);
    pending.pop_back();
    if (sums_images(op) && op.operands[0] == x && is_variance == variance) return true;
    for (const Value operand : op.operands) {
      if (operand.type().elements() < x.type().elements() && seen.insert(operand).second)
        pending.push_back(operand);
    }
  }
  return false;
}

/// Group norms and those over several replicas are written out as (x - mean) * scale.
bool normalizes_images(const Op& op) {
  if (op.is(kNormalize)) return covers_image(op.attributes.ints("axes"), op.operands[0]);
  if (!(op.is(kMul) || op.is(kDiv)) || !op.operands[0].is(kSub)) return false;
  const Values& centered = op.operands[0].op().operands;
  return follows_statistic(centered[1], centered[0], false) &&
         follows_statistic(op.operands[1], centered[0], true);
}

bool has_enough_terms(const Op& op) {
  const Shape& x = op.is(kConv) ? op.operands[0].shape() : op.type().shape;
  const Shape& y = op.is(kConv) ? op.type().shape : op.operands[0].shape();
  const ConvGeometry geometry = conv_geometry(op);
  int64_t terms = x[0];
  for (size_t i = 0; i + 2 < x.size(); ++i) {
    const auto positions_of = [&](int64_t tap) {
      const int64_t offset = tap * geometry.dilation[i] - geometry.padding[i];
      const auto count_below = [&](int64_t end) {
        return std::min(ceil_div(std::max<int64_t>(end - offset, 0), geometry.stride[i]), y[2 + i]);
      };
      return count_below(x[2 + i]) - count_below(0);
    };
    terms *= std::min(positions_of(0), positions_of(op.operands[1].shape()[2 + i] - 1));
  }
  return terms >= kMinTermsPerTap;
}

class Analysis {
 public:
  Analysis(const Module& module, const std::vector<Op*>& ops) {
    for (const StateVariable& variable : module.state) {
      if (variable.role == StateRole::parameter) parameters_.insert(variable.name);
    }
    for (const Op* op : ops) {
      for (size_t i = 0; i < op->results.size(); ++i) origins_[op->result(i)] = origin_of(*op, i);
    }
    for (const Op* op : std::views::reverse(ops)) find_exposed_operands(*op);
  }

  bool permits(const Op& op) const {
    return is_convolution(op) && op.type().rank() >= 4 && origins_.at(op.operands[0]) == Origin::learned &&
           origins_.at(op.operands[1]) == Origin::learned && !exposed_.contains(op.result()) &&
           has_enough_terms(op);
  }

 private:
  Origin origin_of(const Op& op, size_t index) const {
    if (op.is(kCheckpoint)) return origins_.at(yielded_by(op.regions[0])[index]);
    if (op.is(kCustomVjp)) return origins_.at(op.operands[index]);
    if (is_flat(op.result(index)) || op.is(kRandom)) return Origin::uniform;
    if (normalizes_images(op) || (op.is(kRead) && parameters_.contains(op.attributes.text("state"))))
      return Origin::learned;
    if (op.operands.empty() || !op.regions.empty() || op.is(kGrad)) return Origin::raw;
    const Origin last =
        std::ranges::max(op.operands | std::views::transform([&](Value x) { return origins_.at(x); }));
    // A mask may be put together from constants.
    return last == Origin::uniform && (op.is(kPad) || op.is(kConcat)) ? Origin::raw : last;
  }

  /// Whether the results are linear in this operand, with its images as their images, and hide none of it
  /// behind a mask.
  bool passes_on(const Op& op, size_t index) const {
    if (op.is(kAdd) || op.is(kSub) || op.is(kNeg) || op.is(kConcat) || op.is(kResample)) return true;
    if (op.is(kConvert)) return is_float(op.type().dtype);
    if (op.is(kReshape)) {
      const auto image = [](const Shape& shape) { return shape | std::views::reverse | std::views::take(2); };
      return std::ranges::equal(image(op.type().shape), image(op.operands[0].shape()));
    }
    if (op.is(kMul) || (op.is(kDiv) && index == 0))
      return origins_.at(op.operands[1 - index]) == Origin::uniform;
    return is_convolution(op) && index == 0 && origins_.at(op.operands[1]) == Origin::learned;
  }

  /// The op's users have been seen.
  void find_exposed_operands(const Op& op) {
    if (sums_images(op) || normalizes_images(op)) return;
    if (op.is(kCheckpoint)) owners_[op.regions[0].back().get()] = &op;
    const auto owner = owners_.find(&op);
    for (size_t i = 0; i < op.operands.size(); ++i) {
      const bool is_exposed = owner != owners_.end() ? exposed_.contains(owner->second->result(i))
                                                     : !passes_on(op, i) || exposed_.contains(op.result());
      if (is_exposed) exposed_.insert(op.operands[i]);
    }
  }

  std::unordered_set<std::string> parameters_;
  ValueMap<Origin> origins_;
  /// The values whose single elements something may look at before they are normalized.
  ValueSet exposed_;
  /// The checkpoint of each `yield` that ends one.
  std::unordered_map<const Op*, const Op*> owners_;
};

}  // namespace

void permit_winograd(Module& module) {
  for (const auto& function : module.functions) {
    const std::vector<Op*> ops = all_ops(function->body);
    if (std::ranges::none_of(ops, [](const Op* op) { return is_convolution(*op); })) continue;
    const Analysis analysis(module, ops);
    for (Op* op : ops) {
      if (analysis.permits(*op)) op->attributes.set("winograd", int64_t{1});
    }
  }
}

}  // namespace gradplan::passes

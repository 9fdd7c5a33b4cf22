#include "passes/simplify/reassociate.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/regions.h"
#include "ir/rewriter.h"
#include "ir/tables.h"
#include "passes/autodiff/grad_inputs.h"

namespace gradplan::passes {
namespace {

using namespace ir;

constexpr int64_t kChannels = 1;
// A product with fewer terms than this is bound by writing its results.
constexpr int64_t kMinPartTerms = 16;

bool is_pointwise(const Op& op) {
  if (!op.is(kConv)) return false;
  const ConvGeometry geometry = conv_geometry(op);
  const Shape& weight = op.operands[1].shape();
  return geometry.groups == 1 && element_count(weight) == weight[0] * weight[1] &&
         std::ranges::equal(std::span(op.operands[0].shape()).subspan(2),
                            std::span(op.type().shape).subspan(2)) &&
         std::ranges::all_of(geometry.stride, [](int64_t stride) { return stride == 1; }) &&
         std::ranges::all_of(geometry.padding, [](int64_t padding) { return padding == 0; });
}

Value pointwise(Value x, Value weight) {
  Shape shape = x.shape();
  shape[kChannels] = weight.shape()[0];
  const Ints ones(x.rank() - 2, 1);
  return conv(x, weight, {ones, ones, Ints(ones.size(), 0)}, shape);
}

Value as_matrix(Value weight) { return reshape(weight, {weight.shape()[0], weight.shape()[1]}); }

class Reassociator {
 public:
  explicit Reassociator(const Function& function)
      : grad_inputs_(find_grad_inputs(function)), uses_(function) {
    for (const Op* op : all_ops(function.body)) {
      for (const Value operand : op->operands) uses_[operand] += op->is(kForget) ? 0 : 1;
    }
  }

  /// Notes which new values have one user. A rule may replace their ops as well as the user.
  void note(const Rewriter& rewriter, const Op& old) {
    for (const Value result : old.all_results()) {
      if (uses_[result] == 1 && !grad_inputs_.contains(result)) open_.insert(rewriter[result]);
    }
    if (old.is(kConcat) && !grad_inputs_.contains(old.result())) concats_[old.operands.back()] = &old;
  }

  /// Where each concat repeats the last and adds a part, as in a dense block, this keeps the program and its
  /// gradient linear in the number of parts.
  std::optional<Values> extend_concat(const Rewriter& rewriter, const Op& old, const Values& operands) const {
    const int64_t axis = old.attributes.integer("axis");
    for (int64_t count = std::ssize(operands) - 1; count > 1; --count) {
      const auto found = concats_.find(old.operands[count - 1]);
      if (found == concats_.end() || found->second->attributes.integer("axis") != axis ||
          !std::ranges::equal(found->second->operands, std::span(old.operands).first(count)))
        continue;
      Values parts{rewriter[found->second->result()]};
      parts.insert(parts.end(), operands.begin() + count, operands.end());
      return Values{concat(parts, axis)};
    }
    return std::nullopt;
  }

  std::optional<Values> fold(const Op& op) {
    if (const Value better = op.is(kReduceSum) ? pool_first(op) : Value()) return Values{better};
    if (!op.is(kConv) && !op.is(kDot)) return std::nullopt;
    for (const auto rule :
         {&Reassociator::split_concat, &Reassociator::pass_upsampling, &Reassociator::merge_pointwise}) {
      if (const Value better = (this->*rule)(op)) return Values{better};
    }
    return std::nullopt;
  }

 private:
  bool is_open(Value value, const OpDef& def) const { return value.is(def) && open_.contains(value); }

  /// The axis of the weight that meets `axis` of the first operand, if the op sums over just that.
  static std::optional<int64_t> weight_axis(const Op& op, int64_t axis) {
    if (op.is(kConv))
      return axis == kChannels && op.attributes.integer("groups") == 1 ? std::optional(kChannels)
                                                                       : std::nullopt;
    const DotEquation equation = dot_equation(op);
    if (contains(equation.result, equation.lhs[axis])) return std::nullopt;
    return position_of(equation.rhs, equation.lhs[axis]);
  }

  /// Each part after the first costs a pass over the result, and the `concat` costs one over its own.
  Value split_concat(const Op& op) const {
    const Value x = op.operands[0];
    if (!is_open(x, kConcat)) return {};
    const Values& parts = x.op().operands;
    const int64_t axis = x.op().attributes.integer("axis");
    const std::optional<int64_t> along = weight_axis(op, axis);
    if (!along || x.type().elements() / std::ssize(parts) < op.type().elements() ||
        x.type().elements() < op.operands[1].type().elements() ||
        std::ranges::any_of(parts, [&](Value part) { return part.shape()[axis] < kMinPartTerms; }))
      return {};
    Value sum;
    int64_t start = 0;
    for (const Value part : parts) {
      const Value weight = slice_axis(op.operands[1], *along, start, start + part.shape()[axis]);
      const Value product = x.builder().add_like(op, {part, weight})[0];
      sum = sum ? sum + product : product;
      start += part.shape()[axis];
    }
    return sum;
  }

  Value pass_upsampling(const Op& op) const {
    const Value x = op.operands[0];
    if (!is_pointwise(op) || !is_open(x, kResample) || x.op().attributes.integer("axis") <= kChannels)
      return {};
    const Value small = x.op().operands[0];
    if (small.type().elements() > x.type().elements() || op.type().elements() > x.type().elements())
      return {};
    return x.builder().add_like(x.op(), {pointwise(small, op.operands[1])})[0];
  }

  /// Sums the windows of a pointwise convolution's image, and not those of its result. Sums of 16-bit floats
  /// would round or overflow where eager's do not.
  Value pool_first(const Op& sum) const {
    std::vector<const Op*> windows;
    Value y = sum.operands[0];
    for (; is_open(y, kWindow) && y.op().attributes.integer("axis") > kChannels; y = y.op().operands[0])
      windows.insert(windows.begin(), &y.op());
    if (windows.empty() || !is_open(y, kConv) || !is_pointwise(y.op()) || is_narrow(y.dtype()) ||
        sum.attributes.ints("axes") != axis_range(y.rank(), sum.operands[0].rank()) ||
        2 * sum.type().elements() > y.type().elements())
      return {};
    Value x = y.op().operands[0];
    for (const Op* each : windows) x = x.builder().add_like(*each, {x})[0];
    return pointwise(x.builder().add_like(sum, {x})[0], y.op().operands[1]);
  }

  /// Two pointwise convolutions, with at most a bias between them.
  Value merge_pointwise(const Op& op) const {
    Value x = op.operands[0];
    Value bias;
    if (is_open(x, kAdd) && x.op().operands[1].is(kBroadcast) &&
        x.op().operands[1].op().attributes.ints("axes") == Ints{kChannels}) {
      if (!open_.contains(x.op().operands[1])) return {};
      bias = x.op().operands[1].op().operands[0];
      x = x.op().operands[0];
    }
    if (!is_pointwise(op) || !is_open(x, kConv) || !is_pointwise(x.op())) return {};
    const Value first = x.op().operands[1];
    const auto inputs = static_cast<double>(first.shape()[1]);
    const auto middle = static_cast<double>(first.shape()[0]);
    const auto outputs = static_cast<double>(op.type().shape[kChannels]);
    const double positions = static_cast<double>(x.type().elements()) / middle;
    if (inputs * outputs * (positions + middle) >= positions * middle * (inputs + outputs)) return {};
    Shape shape = first.shape();
    shape[0] = op.type().shape[kChannels];
    const Value second = as_matrix(op.operands[1]);
    const Value y = pointwise(x.op().operands[0], reshape(dot(second, as_matrix(first), "om,mi->oi"), shape));
    return bias ? y + broadcast(dot(second, bias, "om,m->o"), y.shape(), {kChannels}) : y;
  }

  GradInputs grad_inputs_;
  IdTable<int32_t> uses_;
  IdSet open_;
  ValueMap<const Op*> concats_;  ///< The old ones, by their last part.
};

}  // namespace

void reassociate(Function& function) {
  Reassociator reassociator(function);
  Rewriter rewriter(function);
  rewriter.builder().folder = [&](const Op& op) { return reassociator.fold(op); };
  // The folder also sees the ops in regions, but leaves them alone: note() opens no value there.
  for (size_t position = 0; position < rewriter.old_body().size(); ++position) {
    const Op& old = *rewriter.old_body()[position];
    if (old.is(kConcat)) {
      // It is copied, since later ones are compared with its old operands.
      rewriter.rewrite(old, [&](Rewriter&, const Op&, const Values& operands) {
        return reassociator.extend_concat(rewriter, old, operands);
      });
    } else {
      rewriter.move(position);
    }
    reassociator.note(rewriter, old);
  }
  remove_dead_ops(function);
}

}  // namespace gradplan::passes

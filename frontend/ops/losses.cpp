#include "frontend/ops/losses.h"

#include <limits>

#include "frontend/ops/arguments.h"
#include "frontend/ops/domains.h"
#include "frontend/ops/indexing.h"

namespace gradplan::ops {
namespace {

Value reduce(Value losses, Reduction reduction) {
  if (reduction == Reduction::none) return losses;
  return reduction == Reduction::sum ? ops::sum(losses, {}) : ops::mean(losses, {});
}

Value difference(const char* name, Value x, const Argument& target) {
  const Checker check(name, x);
  check.floating(x);
  return ir::apply(ir::kSub, unify(check, {x, target}, result_type({x, target})));
}

/// Half the square of `error` up to `knee`, and from there its tangent.
Value huber(Value error, double knee) {
  const Value size = ir::abs(error);
  const Value near = ir::lt(size, knee);
  const Value small = ir::select(near, error, 0.0);
  const Value quadratic = small * small * 0.5;
  return ir::select(near, quadratic, (size - knee / 2) * knee);
}

/// Checks the scores and class weights, and gives the axis of the classes.
int64_t class_axis(const Checker& check, Value scores, Value weight) {
  check.floating(scores);
  check(scores.rank() > 0, "the input needs an axis of classes, but is a scalar");
  const int64_t axis = scores.rank() == 1 ? 0 : 1;
  check.companion("weight", weight, scores, {scores.shape()[axis]});
  return axis;
}

/// Labels for a tensor of class scores: checked when the step runs, and perhaps weighted or ignored.
class Labels {
 public:
  Labels(const Checker& check, Value scores, Value labels, const ClassLossOptions& options)
      : scores_(scores),
        labels_(labels),
        axis_(class_axis(check, scores, options.weight)),
        options_(options) {
    const Shape shape = ir::pick(scores.shape(), ir::other_axes(scores.rank(), {axis_}));
    check(is_integer(labels.dtype()) && labels.shape() == shape,
          "the input {} needs integer labels of shape {}, but they are {}", to_string(scores.shape()),
          to_string(shape), to_string(labels.type()));
    // An index that the labels' type cannot hold matches none of them.
    const ir::Scalar ignored = ir::make_scalar(labels.dtype(), options.ignore_index);
    const bool may_ignore = ignored.integer == options.ignore_index;
    ir::check(labels, scores.shape()[axis_], may_ignore ? Ints{options.ignore_index} : Ints{}, "label");
    if (may_ignore) counts_ = ir::ne(labels, ir::constant(labels.builder(), labels.type(), ignored));
    if (options.weight) weights_ = pick(ir::broadcast(options.weight, scores.shape(), {axis_}));
  }

  int64_t axis() const { return axis_; }

  /// The element of `per_class` at each example's label.
  Value pick(Value per_class) const {
    const Shape& shape = scores_.shape();
    // Checked labels fit the type that counts the classes, and ignored ones are masked afterwards.
    const DType dtype = shape[axis_] <= std::numeric_limits<int32_t>::max() ? DType::i32 : DType::i64;
    const Value classes = ir::iota(labels_.builder(), {dtype, shape}, axis_);
    const Value chosen = ir::eq(classes, ir::spread(ir::convert(labels_, dtype), shape, {axis_}));
    return ir::reduce_sum(ir::select(chosen, per_class, 0.0), {axis_});
  }

  Value weighted(Value losses) const { return weights_ ? losses * weights_ : losses; }

  /// If all labels are ignored the mean is NaN, and the select keeps that out of the gradients.
  Value total(Value losses) const {
    const auto counted = [&](Value x) { return counts_ ? ir::select(counts_, x, 0.0) : x; };
    if (options_.reduction != Reduction::mean || (!counts_ && !weights_)) {
      return reduce(counted(losses), options_.reduction);
    }
    const Value divisor = ops::sum(counted(weights_ ? weights_ : ir::full_like(losses, 1)), {});
    return ops::sum(counted(losses), {}) / divisor;
  }

 private:
  Value scores_;
  Value labels_;
  int64_t axis_;
  ClassLossOptions options_;
  Value counts_;   ///< Which examples are not ignored. None if all count.
  Value weights_;  ///< Of each example.
};

Value weighted_log_softmax(Value logits, int64_t axis, Value weight) {
  return scale_and_shift(ir::log_softmax(logits, axis), {.weight = weight}, {axis});
}

}  // namespace

Value cross_entropy(Value logits, Value target, const ClassLossOptions& options, double label_smoothing) {
  const Checker check("cross_entropy", logits);
  check(label_smoothing >= 0 && label_smoothing <= 1, "'label_smoothing' must be from 0 to 1, but is {}",
        label_smoothing);
  if (is_float(target.dtype()) && target.shape() == logits.shape()) {
    const int64_t axis = class_axis(check, logits, options.weight);
    check(options.ignore_index < 0, "'ignore_index' does not apply to class probabilities");
    if (label_smoothing > 0) {
      target = target * (1 - label_smoothing) + label_smoothing / static_cast<double>(logits.shape()[axis]);
    }
    const Value terms = ops::mul(weighted_log_softmax(logits, axis, options.weight), target);
    return reduce(-ir::reduce_sum(terms, {axis}), options.reduction);
  }
  const Labels labels(check, logits, target, options);
  const Value losses = labels.weighted(ir::cross_entropy(logits, target, labels.axis()));
  if (label_smoothing == 0) return labels.total(losses);
  const Value uniform =
      ir::mean(weighted_log_softmax(logits, labels.axis(), options.weight), {labels.axis()});
  const Value smoothing = uniform * label_smoothing;
  return labels.total(losses * (1 - label_smoothing) - smoothing);
}

Value nll_loss(Value log_probabilities, Value labels, const ClassLossOptions& options) {
  const Labels checked(Checker("nll_loss", labels), log_probabilities, labels, options);
  return checked.total(checked.weighted(-checked.pick(log_probabilities)));
}

Value mse_loss(Value x, const Argument& target, Reduction reduction) {
  return reduce(ops::square(difference("mse_loss", x, target)), reduction);
}

Value l1_loss(Value x, const Argument& target, Reduction reduction) {
  return reduce(ir::abs(difference("l1_loss", x, target)), reduction);
}

Value binary_cross_entropy_with_logits(Value logits, const Argument& target, Value weight, Value pos_weight,
                                       Reduction reduction) {
  const Checker check("binary_cross_entropy_with_logits", logits);
  check.floating(logits);
  const auto like_logits = [&](const char* what, const Argument& argument) {
    const Shape shape = argument.tensor ? argument.tensor.shape() : Shape{};
    check(broadcast_shapes(check, logits.shape(), shape) == logits.shape(),
          "the {} {} does not fit the input {}", what, to_string(shape), to_string(logits.shape()));
    return materialize(check.builder(), argument, logits.type());
  };
  const Value truth = like_logits("target", target);
  Value surprise = ir::softplus(-logits);
  if (pos_weight) surprise = surprise * ((like_logits("pos_weight", pos_weight) - 1.0) * truth + 1.0);
  const Value losses = (1.0 - truth) * logits + surprise;
  return reduce(weight ? losses * like_logits("weight", weight) : losses, reduction);
}

Value smooth_l1_loss(Value x, const Argument& target, Reduction reduction, double beta) {
  if (beta == 0) return l1_loss(x, target, reduction);
  return reduce(huber(difference("smooth_l1_loss", x, target), beta) / beta, reduction);
}

Value huber_loss(Value x, const Argument& target, Reduction reduction, double delta) {
  return reduce(huber(difference("huber_loss", x, target), delta), reduction);
}

Value soft_margin_loss(Value x, const Argument& target, Reduction reduction) {
  return reduce(ir::softplus(-ops::mul(x, target)), reduction);
}

// PyTorch bounds the logarithms, and apart from that, the divisor p * (1 - p) of their derivative. Where the
// second bound holds, the value and the slope are therefore separate terms.
Value binary_cross_entropy(Value probabilities, Value target, Value weight, Reduction reduction) {
  constexpr double kLeastLogarithm = -100;
  constexpr double kLeastDivisor = 1e-12F;
  const Checker check("binary_cross_entropy", probabilities);
  check.floating(probabilities);
  check.companion("target", target, probabilities, probabilities.shape());
  require_probability("the input of binary_cross_entropy", probabilities);
  require_probability("the target of binary_cross_entropy", target);
  const Value fixed = ir::stop_gradient(probabilities);
  const Value certain = ir::lt(fixed * (1.0 - fixed), kLeastDivisor);
  const Value p = ir::select(certain, fixed, probabilities);
  const Value absent = (target - 1.0) * ir::maximum(ir::log1p(-p), kLeastLogarithm);
  const Value value = absent - target * ir::maximum(ir::log(p), kLeastLogarithm);
  const Value slope = ir::select(certain, (fixed - target) / kLeastDivisor, 0.0);
  const Value losses = value + (probabilities - fixed) * slope;
  return reduce(weight ? ops::mul(losses, weight) : losses, reduction);
}

Value multi_margin_loss(Value x, Value labels, double p, double margin, Value weight, Reduction reduction) {
  Checker("multi_margin_loss", x).floating(x);
  const Value scores = ops::reshape(x, {labels.type().elements(), -1});
  const Value truth = ops::reshape(labels, {-1, 1});
  const Value excess = ops::relu(ops::sub(scores, ops::gather(scores, 1, truth)) + margin);
  const Value is_truth = ops::eq(ir::iota(x.builder(), {DType::i64, scores.shape()}, 1), truth);
  Value losses = ir::mean(ir::select(is_truth, 0.0, ops::pow(excess, p)), {1});
  if (weight) losses = losses * ops::gather(weight, 0, ops::flatten(labels, 0, -1));
  return reduce(ir::reshape(losses, labels.shape()), reduction);
}

Value multilabel_margin_loss(Value x, Value labels, Reduction reduction) {
  Checker("multilabel_margin_loss", x).floating(x);
  const Value scores = ops::reshape(x, {x.rank() == 2 ? x.shape()[0] : 1, -1});
  labels = ops::reshape(labels, scores.shape());
  ir::check(labels, scores.shape()[1], {-1}, "label");
  const Value is_listed = ir::eq(ops::cumsum(ir::lt(labels, 0.0), 1), 0.0);
  const Value classes = ir::select(is_listed, labels, 0.0);
  const Value mentions =
      ops::scatter_add(ir::full_like(labels, 0), 1, classes, ir::convert(is_listed, labels.dtype()));
  // Each listed class, along axis 1, against each that is not, along axis 2.
  const Value listed = ops::unsqueeze(ops::gather(scores, 1, classes), 2);
  const Value excess = ops::relu(ops::sub(ops::unsqueeze(scores, 1), listed) + 1.0);
  const Value is_rival = ops::unsqueeze(ir::eq(mentions, 0.0), 1);
  const Value counts = ops::logical_and(ops::unsqueeze(is_listed, 2), is_rival);
  const Value losses =
      ir::reduce_sum(ir::select(counts, excess, 0.0), {1, 2}) / static_cast<double>(scores.shape()[1]);
  return reduce(x.rank() == 2 ? losses : ir::reshape(losses, {}), reduction);
}

}  // namespace gradplan::ops

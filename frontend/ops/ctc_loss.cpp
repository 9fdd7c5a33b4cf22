// Connectionist temporal classification (Graves et al., 2006). A path runs through the target's labels with a
// blank before, between and after them, and a loop over time sums the paths that reach each of these states.

#include <limits>

#include "frontend/ops/arguments.h"
#include "frontend/ops/indexing.h"
#include "frontend/ops/losses.h"
#include "frontend/ops/math.h"
#include "ir/indexing.h"
#include "ir/regions.h"

namespace gradplan::ops {
namespace {

/// Stands for the logarithm of zero, which would put NaN into the gradients.
constexpr double kImpossible = -1e30;

/// Each state has the value of the one `distance` before it.
Value shifted(Value states, int64_t distance, double fill) {
  return ir::slice_axis(ir::pad(states, {0, distance}, {0, 0}, {0, 0}, fill), 1, 0, states.shape()[1]);
}

Value along_rows(Value per_example, const Shape& shape) { return ir::broadcast(per_example, shape, {0}); }

/// The class of each state, as [batch, states].
Value state_classes(Value targets, Value lengths, int64_t longest, int64_t blank) {
  const TensorType type{DType::i64, {lengths.shape()[0], longest}};
  const Value places = ir::iota(targets.builder(), type, 1);
  Value labels = ir::convert(targets, DType::i64);
  if (targets.rank() == 1) {
    const Value starts = along_rows(ops::cumsum(lengths, 0) - lengths, type.shape);
    labels = ir::reshape(ir::gather(labels, ops::flatten(starts + places, 0, -1), 0), type.shape);
  }
  labels = ir::select(ir::lt(places, along_rows(lengths, type.shape)), labels, static_cast<double>(blank));
  return ir::pad(labels, {0, 1}, {0, 1}, {0, 1}, static_cast<double>(blank));
}

/// The logarithm of the probability of each state after the last step. `scores` is [time, batch, states].
Value sum_paths(Value scores, Value classes, Value is_active) {
  const Value may_skip = ir::ne(classes, shifted(classes, 2, -1));
  const Value first = ir::eq(ir::iota(scores.builder(), classes.type(), 1), 0.0);
  const Value start =
      ir::select(first, ir::constant(scores.builder(), {scores.dtype(), classes.shape()}, 0.0), kImpossible);
  return ir::scan(
      scores.builder(), scores.shape()[0], {start}, {scores, is_active}, [&](const Values& given) {
        const Value before = given[0];
        const Value near = ops::logaddexp(before, shifted(before, 1, kImpossible));
        const Value all =
            ops::logaddexp(near, ir::select(may_skip, shifted(before, 2, kImpossible), kImpossible));
        return Values{ir::select(along_rows(given[2], classes.shape()), all + given[1], before)};
      })[0];
}

}  // namespace

Value ctc_loss(Value log_probabilities, Value targets, Value input_lengths, Value target_lengths,
               const CtcOptions& options) {
  const Checker check("ctc_loss", log_probabilities);
  check.floating(log_probabilities);
  const bool batched = log_probabilities.rank() == 3;
  const Value x = batched ? log_probabilities : ops::unsqueeze(log_probabilities, 1);
  const int64_t steps = x.shape()[0];
  const int64_t batch = x.shape()[1];
  input_lengths = ops::reshape(ir::convert(input_lengths, DType::i64), {batch});
  target_lengths = ops::reshape(ir::convert(target_lengths, DType::i64), {batch});
  ir::check(input_lengths, steps + 1, {}, "input length");
  ir::check(target_lengths, targets.shape().back() + 1, {}, "target length");
  if (targets.rank() == 1)
    ir::check(ops::sum(target_lengths, {}), targets.shape()[0] + 1, {}, "total target length");

  // No path fits a target that is longer than the input.
  const int64_t longest = targets.rank() == 1 ? std::min(targets.shape()[0], steps) : targets.shape()[1];
  const Value classes = state_classes(targets, target_lengths, longest, options.blank);
  ir::check(classes, x.shape()[2], {}, "label");
  const Value scores = ir::gather(x, ir::spread(classes, {steps, batch, classes.shape()[1]}, {0}), 2);
  const Value time = ir::iota(x.builder(), {DType::i64, {steps, batch}}, 0);
  const Value is_active = ir::lt(time, ir::spread(input_lengths, time.shape(), {0}));
  const Value reached = sum_paths(ir::maximum(scores, kImpossible), classes, is_active);

  const Value to_end =
      along_rows(target_lengths * 2.0, classes.shape()) - ir::iota(x.builder(), classes.type(), 1);
  const Value is_final = ir::eq(to_end, 0.0) | ir::eq(to_end, 1.0);
  Value losses = -ops::logsumexp(ir::select(is_final, reached, kImpossible), {.dim = {1}});
  const Value is_possible = ir::lt(losses, -kImpossible / 2);

  // PyTorch's gradient also has the probabilities, a term that the log_softmax before it would cancel.
  const Value mass =
      ir::reduce_sum(ir::exp(ir::select(ir::spread(is_active, x.shape(), {2}), x, 0.0)), {0, 2});
  losses = ir::with_gradient_of(losses, losses + mass);
  losses =
      ir::select(is_possible, losses, options.zero_infinity ? 0 : std::numeric_limits<double>::infinity());
  if (options.reduction == Reduction::none) return batched ? losses : ir::reshape(losses, {});
  if (options.reduction == Reduction::sum) return ops::sum(losses, {});
  return ops::mean(ops::div(losses, ir::maximum(target_lengths, 1.0)), {});
}

}  // namespace gradplan::ops

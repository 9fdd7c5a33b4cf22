#pragma once

#include "frontend/ops/ops.h"

/// The losses that ops.h leaves out. Its rules apply.
namespace gradplan::ops {

Value smooth_l1_loss(Value x, const Argument& target, Reduction reduction, double beta);
Value huber_loss(Value x, const Argument& target, Reduction reduction, double delta);
Value soft_margin_loss(Value x, const Argument& target, Reduction reduction);
/// A probability outside [0, 1] gives NaN.
Value binary_cross_entropy(Value probabilities, Value target, Value weight, Reduction reduction);

/// `p` is 1 or 2.
Value multi_margin_loss(Value x, Value labels, double p, double margin, Value weight, Reduction reduction);
/// Each row of `labels` lists its classes, up to the first -1.
Value multilabel_margin_loss(Value x, Value labels, Reduction reduction);

// ctc_loss.cpp
struct CtcOptions {
  int64_t blank = 0;
  Reduction reduction = Reduction::mean;
  bool zero_infinity = false;
};

/// An example whose loss is infinite gives no gradient.
Value ctc_loss(Value log_probabilities, Value targets, Value input_lengths, Value target_lengths,
               const CtcOptions& options);

}  // namespace gradplan::ops

#pragma once

#include "frontend/ops/ops.h"

/// The normalizations that ops.h leaves out. Its rules apply.
namespace gradplan::ops {

/// The running statistics follow the average of the examples' own.
BatchNormResult instance_norm(Value x, const RunningStatistics& running, const Affine& affine,
                              bool use_input_stats, const Argument& momentum, double eps);
/// `eps` defaults to the dtype's machine epsilon.
Value rms_norm(Value x, const Shape& normalized_shape, Value weight, std::optional<double> eps);

}  // namespace gradplan::ops

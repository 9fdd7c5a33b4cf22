#pragma once

#include "frontend/ops/ops.h"

/// Tensors that follow a pattern. The rules of ops.h apply, except that these need no tensor argument.
namespace gradplan::ops {

/// The vector start, start + step...
Value arange(ir::Builder& builder, const TensorType& type, const Argument& start, const Argument& step);
/// A vector that runs evenly from `start` to `end`.
Value linspace(ir::Builder& builder, const TensorType& type, const Argument& start, const Argument& end);
Value eye(ir::Builder& builder, const TensorType& type);

}  // namespace gradplan::ops

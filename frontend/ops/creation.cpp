#include "frontend/ops/creation.h"

#include "frontend/ops/arguments.h"

namespace gradplan::ops {

Value arange(ir::Builder& builder, const TensorType& type, const Argument& start, const Argument& step) {
  const bool whole = !is_float(type.dtype) || (!is_float(start.dtype) && !is_float(step.dtype));
  const TensorType wide{whole ? DType::i64 : DType::f64, type.shape};
  if (is_one(step) && !start.tensor && start.real == 0 && !is_float(type.dtype))
    return ir::iota(builder, type, 0);
  const Value steps = ir::iota(builder, wide, 0);
  const Value offsets = steps * materialize(builder, step, wide);
  return ir::convert(offsets + materialize(builder, start, wide), type.dtype);
}

// Each half counts from its own end, so that both ends are exact.
Value linspace(ir::Builder& builder, const TensorType& type, const Argument& start, const Argument& end) {
  const TensorType wide{DType::f64, type.shape};
  const auto bound = [&](const Argument& argument) {
    const Value given = ops::detach(materialize(builder, argument, {type.dtype, {}}));
    return materialize(builder, given, wide);
  };
  const int64_t count = type.elements();
  const Value first = bound(start);
  if (count == 1) return ir::convert(first, type.dtype);
  const Value last = bound(end);
  const Value step = (last - first) / static_cast<double>(count - 1);
  const Value position = ir::iota(builder, wide, 0);
  const Value rising = first + step * position;
  const Value falling = last - step * (static_cast<double>(count - 1) - position);
  const int64_t half = count / 2;
  return ir::convert(ir::select(ir::lt(position, static_cast<double>(half)), rising, falling), type.dtype);
}

Value eye(ir::Builder& builder, const TensorType& type) {
  const Value rows = ir::iota(builder, {DType::i64, type.shape}, 0);
  return ir::convert(ir::eq(rows, ir::iota(builder, rows.type(), 1)), type.dtype);
}

}  // namespace gradplan::ops

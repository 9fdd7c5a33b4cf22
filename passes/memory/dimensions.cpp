#include "passes/memory/dimensions.h"

#include <numeric>

#include "ir/indexing.h"

namespace gradplan::passes {

using namespace ir;

std::vector<Dimension> dimensions_of(const Op& op) {
  // A scatter into state works in place, where its chunks would be copies.
  if (!op.def->axes || (is_scatter(op) && op.operands[0].is(kRead))) return {};
  std::vector<Dimension> found;
  for (AxisLink& link : op.def->axes(op)) {
    if (link.kind == AxisLink::Kind::innermost) continue;
    int64_t parts = link.kind == AxisLink::Kind::mixed ? link.groups : 0;
    if (link.result_axis != kNoAxis) parts = std::gcd(parts, op.type().shape[link.result_axis]);
    for (size_t i = 0; i < op.operands.size(); ++i) {
      if (link.operand_axes[i] != kNoAxis)
        parts = std::gcd(parts, op.operands[i].shape()[link.operand_axes[i]]);
    }
    if (parts > 1) found.push_back({link.result_axis, std::move(link.operand_axes), parts});
  }
  return found;
}

Value build_chunk(Builder& builder, const Op& op, const Dimension& dimension, const Values& operands,
                  int64_t trips, const std::function<Value()>& trip, int64_t parts) {
  const int64_t axis = dimension.result_axis;
  TensorType type = op.type();
  if (axis != kWhole) type.shape[axis] = chunk_size(type.shape[axis], parts > 0 ? parts : trips, trips);
  Attributes attributes = op.attributes;
  if (op.is(kSlice)) {
    Ints stop = attributes.ints("stop");
    stop[axis] = type.shape[axis];
    attributes.set("stop", stop);
  }
  if (!op.is(kDot) && op.def->kind == OpKind::contraction && dimension.operand_axes[0] == 1)
    attributes.set("groups", attributes.integer("groups") / trips);
  const Value chunk = builder.add(*op.def, operands, attributes,
                                  op.def->declares_type ? std::optional(type) : std::nullopt)[0];
  if (!op.is(kIota) || attributes.integer("axis") != axis) return chunk;
  const Value start = convert(trip(), DType::i64) * static_cast<double>(type.shape[axis]);
  const Value offset = broadcast(convert(start, type.dtype), type.shape, {});
  // A boolean position is false only at zero.
  return type.dtype == DType::boolean ? chunk | offset : chunk + offset;
}

Value positions_from(Value start, const Shape& shape, int64_t axis) {
  const Shape line{shape[axis]};
  return broadcast(iota(start.builder(), {DType::i32, line}, 0) + broadcast(start, line, {}), shape, {axis});
}

Value take_rows(Value whole, int64_t axis, Value start, int64_t count) {
  Shape shape = whole.shape();
  shape[axis] = count;
  return gather(whole, positions_from(start, shape, axis), axis);
}

}  // namespace gradplan::passes

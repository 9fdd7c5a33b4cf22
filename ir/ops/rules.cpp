#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

void expect_in_range(const Op& op, std::string_view name, int64_t value, int64_t minimum) {
  expect(value >= minimum, op, "'{}' must be at least {}, but is {}", name, minimum, value);
  expect(value <= kMaxElements, op, "'{}' is too large: {}", name, value);
}

}  // namespace

void expect_float(const Op& op, Value operand) {
  expect(is_float(operand.dtype()), op, "needs a float type, but has {}", to_string(operand.dtype()));
}

void expect_same_type(const Op& op, const TensorType& a, const TensorType& b) {
  if (a != b) expect(false, op, "the types {} and {} must be the same", to_string(a), to_string(b));
}

int64_t expect_axis(const Op& op, int64_t rank) {
  const int64_t axis = op.attributes.integer("axis");
  expect(axis >= 0 && axis < rank, op, "there is no axis {} in a tensor with {} axes", axis, rank);
  return axis;
}

const Ints& expect_axes(const Op& op, int64_t rank) {
  const Ints& axes = op.attributes.ints("axes");
  int64_t previous = -1;
  for (const int64_t axis : axes) {
    if (axis <= previous || axis >= rank)
      expect(false, op, "the axes {} must ascend from 0 to at most {}", to_string(axes), rank - 1);
    previous = axis;
  }
  return axes;
}

const Ints& expect_sizes(const Op& op, std::string_view name, int64_t count, int64_t minimum) {
  const Ints& values = op.attributes.ints(name);
  expect(std::ssize(values) == count, op, "'{}' needs {} entries, but has {}", name, count, values.size());
  for (const int64_t value : values) expect_in_range(op, name, value, minimum);
  return values;
}

int64_t expect_size(const Op& op, std::string_view name, int64_t minimum) {
  const int64_t value = op.attributes.integer(name);
  expect_in_range(op, name, value, minimum);
  return value;
}

void expect_flag(const Op& op, std::string_view name) {
  const int64_t value = op.attributes.integer(name);
  expect(value == 0 || value == 1, op, "'{}' must be 0 or 1, but is {}", name, value);
}

int64_t checked_span(const Op& op, int64_t count, int64_t step) {
  expect(count <= 1 || step <= kMaxElements / (count - 1), op, "{} steps of {} reach too far", count, step);
  return (count - 1) * step + 1;
}

Types types_of(std::span<const Value> values) {
  Types types;
  for (const Value value : values) types.push_back(value.type());
  return types;
}

TensorType reduced_type(const Op& op, const Ints& axes) {
  const Value x = op.operands[0];
  return {x.dtype(), pick(x.shape(), other_axes(x.rank(), axes))};
}

AxisLink same_axis(const Op& op, AxisLink::Kind kind, int64_t axis) {
  return {kind, axis, Ints(op.operands.size(), axis)};
}

AxisLinks aligned_axes(const Op& op, const Ints& mixed) {
  const int64_t rank = std::min(op.type().rank(), op.operands.empty() ? INT64_MAX : op.operands[0].rank());
  AxisLinks links;
  links.reserve(rank);
  for (int64_t axis = 0; axis < rank; ++axis)
    links.push_back(
        same_axis(op, contains(mixed, axis) ? AxisLink::Kind::mixed : AxisLink::Kind::kept, axis));
  return links;
}

AxisLinks keeps_every_axis(const Op& op) { return aligned_axes(op); }

AxisLinks mixes_its_axis(const Op& op) { return aligned_axes(op, {op.attributes.integer("axis")}); }

std::function<Cost(const Op&)> operations(double count) {
  return [count](const Op&) { return Cost{.operations = count}; };
}

Value add_or_null(Value a, Value b) {
  if (a && b) return a + b;
  return a ? a : b;
}

Values linear_jvp(const Op& op, const Values& tangents) {
  Values operands = tangents;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i]) operands[i] = full_like(op.operands[i], 0);
  }
  return op.result().builder().add_like(op, std::move(operands));
}

Values bilinear_jvp(const Op& op, const Values& tangents) {
  Builder& builder = op.result().builder();
  const Value left = tangents[0] ? builder.add_like(op, {tangents[0], op.operands[1]})[0] : Value();
  const Value right = tangents[1] ? builder.add_like(op, {op.operands[0], tangents[1]})[0] : Value();
  return {add_or_null(left, right)};
}

}  // namespace gradplan::ir

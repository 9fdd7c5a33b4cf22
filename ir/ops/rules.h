#pragma once

#include "ir/axes.h"
#include "ir/invalid_op.h"
#include "ir/ops.h"

/// What the definitions of ops share.
namespace gradplan::ir {

/// A condition of a shape rule. The message names the op and its source line.
template <class... Args>
void expect(bool condition, const Op& op, fmt::format_string<Args...> format, Args&&... args) {
  if (condition) return;
  throw InvalidOp(op.location,
                  fmt::format("{}: {}", op.def->name, fmt::format(format, std::forward<Args>(args)...)));
}

void expect_float(const Op& op, Value operand);
void expect_same_type(const Op& op, const TensorType& a, const TensorType& b);
/// The attribute `axis`, checked against `rank`.
int64_t expect_axis(const Op& op, int64_t rank);
/// The attribute `axes`, checked to ascend and to be below `rank`.
const Ints& expect_axes(const Op& op, int64_t rank);
/// A list attribute of `count` sizes or offsets, each from `minimum` to kMaxElements.
const Ints& expect_sizes(const Op& op, std::string_view name, int64_t count, int64_t minimum);
int64_t expect_size(const Op& op, std::string_view name, int64_t minimum);
/// The attribute `name`, checked to be 0 or 1.
void expect_flag(const Op& op, std::string_view name);
/// How many positions `count` points that are `step` apart cover, checked against overflow.
int64_t checked_span(const Op& op, int64_t count, int64_t step);

Types types_of(std::span<const Value> values);
/// The first operand's type without `axes`.
TensorType reduced_type(const Op& op, const Ints& axes);

/// The link of `axis` of the result with the same axis of each operand.
AxisLink same_axis(const Op& op, AxisLink::Kind kind, int64_t axis);
/// The axes of an op whose operands and result have theirs in the same places. Those of `mixed` are mixed,
/// and the others kept.
AxisLinks aligned_axes(const Op& op, const Ints& mixed = {});
AxisLinks keeps_every_axis(const Op& op);
/// For an op that works along its attribute `axis`.
AxisLinks mixes_its_axis(const Op& op);
/// Where `item` is in `list`, or kNoAxis.
template <class List, class Item>
int64_t axis_or_none(const List& list, const Item& item) {
  return contains(list, item) ? position_of(list, item) : kNoAxis;
}

/// The cost of so many operations for each element.
std::function<Cost(const Op&)> operations(double count);

/// a + b, where null is zero.
Value add_or_null(Value a, Value b);
/// The jvp of an op that is linear in all of its operands together.
Values linear_jvp(const Op& op, const Values& tangents);
/// The jvp of an op that is linear in each of two operands.
Values bilinear_jvp(const Op& op, const Values& tangents);

}  // namespace gradplan::ir

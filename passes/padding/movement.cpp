#include "passes/padding/movement.h"

#include "ir/indexing.h"
#include "ir/ops.h"

namespace gradplan::passes {

using namespace ir;

double value_of_pad(const Op& op) {
  const Attribute& value = op.attributes.at("value");
  const auto* integer = std::get_if<int64_t>(&value);
  return integer != nullptr ? static_cast<double>(*integer) : std::get<double>(value);
}

Value pad_padded(const Op& old, Value x, const Samples& samples, Padding& padding) {
  Attributes rest = old.attributes;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Series low = samples.attribute(old, "low", axis);
    const Series interior = samples.attribute(old, "interior", axis);
    if (is_fixed(low) && is_fixed(interior)) continue;
    const Value own = padding.positions(old.type().shape[axis]);
    const Value offset = own - padding.number(low, own.type());
    const Value period = padding.number(interior, own.type()) + 1.0;
    const Value from = floor_div(offset, period);
    const Value is_inside = ge(from, 0.0) & lt(from, static_cast<double>(x.shape()[axis]));
    const Value is_taken = is_inside & eq(from * period, offset);
    x = take(x, axis, from);
    x = select(broadcast(is_taken, x.shape(), {axis}), x, value_of_pad(old));
    for (const char* name : {"low", "high", "interior"}) {
      Ints counts = rest.ints(name);
      counts[axis] = 0;
      rest.set(name, counts);
    }
  }
  return apply(kPad, {x}, rest);
}

Value slice_padded(const Op& old, Value x, const Samples& samples, Padding& padding) {
  Ints start = old.attributes.ints("start");
  Ints stop = old.attributes.ints("stop");
  Ints step = old.attributes.ints("step");
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Series first = samples.attribute(old, "start", axis);
    const Series stride = samples.attribute(old, "step", axis);
    if (is_fixed(first) && is_fixed(stride)) continue;
    const Value own = padding.positions(old.type().shape[axis]);
    const Value spaced = own * padding.number(stride, own.type());
    x = take(x, axis, spaced + padding.number(first, own.type()));
    start[axis] = 0;
    stop[axis] = x.shape()[axis];
    step[axis] = 1;
  }
  return slice(x, start, stop, step);
}

Value without_gaps(const Op& old, Value joined, const Samples& samples, Padding& padding) {
  const int64_t axis = old.attributes.integer("axis");
  const Value own = padding.positions(joined.shape()[axis]);
  Value end = full_like(own, 0);
  Value from = own;
  for (const Value part : std::span(old.operands).first(old.operands.size() - 1)) {
    const Series length = samples.length(part, axis);
    const Value count = padding.number(length, own.type());
    end = end + count;
    if (!is_fixed(length)) from = from + select(ge(own, end), static_cast<double>(length[0]) - count, 0.0);
  }
  return from == own ? joined : take(joined, axis, from);
}

}  // namespace gradplan::passes

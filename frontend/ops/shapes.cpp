#include "frontend/ops/arguments.h"

namespace gradplan::ops {
namespace {

/// The axis `dim` of `x`, which must have one.
int64_t axis_of(const Checker& check, Value x, int64_t dim) {
  check(x.rank() > 0, "needs a tensor with axes, but has the scalar {}", to_string(x.type()));
  return check.axis(dim, x.rank());
}

/// `index` counted from 0.
int64_t index_in(const Checker& check, int64_t index, int64_t size) {
  check(index >= -size && index < size, "index {} is out of range for an axis of size {}", index, size);
  return index < 0 ? index + size : index;
}

Value join(const Checker& check, const Values& tensors, int64_t axis) {
  const DType dtype = result_type({tensors.begin(), tensors.end()});
  const Value first = tensors.front();
  const Ints others = ir::other_axes(first.rank(), {axis});
  Values parts;
  for (const Value part : tensors) {
    check(part.rank() == first.rank() && ir::pick(part.shape(), others) == ir::pick(first.shape(), others),
          "the shapes {} and {} may differ only in dim {}", to_string(first.shape()), to_string(part.shape()),
          axis);
    parts.push_back(ir::convert(part, dtype));
  }
  return ir::concat(parts, axis);
}

}  // namespace

Value reshape(Value x, const Ints& shape) {
  const Checker check("reshape", x);
  Shape result = shape;
  const auto inferred = std::ranges::find(result, -1);
  if (inferred != result.end()) *inferred = 1;
  check(std::ranges::all_of(result, [](int64_t size) { return size > 0; }),
        "the sizes of {} must be positive, apart from at most one -1", to_string(shape));
  check(is_valid_shape(result), "the shape {} is too large", to_string(shape));
  const int64_t elements = x.type().elements();
  if (inferred != result.end()) *inferred = elements / element_count(result);
  check(element_count(result) == elements, "the input {} has {} elements, which do not fit the shape {}",
        to_string(x.shape()), elements, to_string(shape));
  return ir::reshape(x, result);
}

Value flatten(Value x, int64_t start_dim, int64_t end_dim) {
  const Checker check("flatten", x);
  const int64_t first = check.axis(start_dim, x.rank());
  const int64_t last = check.axis(end_dim, x.rank());
  check(first <= last, "start_dim {} comes after end_dim {}", start_dim, end_dim);
  if (x.rank() == 0) return ir::reshape(x, {1});
  Shape shape = x.shape();
  shape[first] = element_count(ir::pick(shape, ir::axis_range(first, last + 1)));
  shape.erase(shape.begin() + first + 1, shape.begin() + last + 1);
  return ir::reshape(x, shape);
}

Value permute(Value x, const Ints& dims) {
  const Checker check("permute", x);
  Ints order;
  for (const int64_t dim : dims) order.push_back(check.axis(dim, x.rank()));
  check(ir::is_permutation(order, x.rank()), "the dims {} must name each axis of {} once", to_string(dims),
        to_string(x.shape()));
  return ir::transpose(x, order);
}

Value transpose(Value x, int64_t dim0, int64_t dim1) {
  const Checker check("transpose", x);
  const int64_t a = check.axis(dim0, x.rank());
  const int64_t b = check.axis(dim1, x.rank());
  Ints order = ir::axis_range(0, x.rank());
  if (a != b) std::swap(order[a], order[b]);
  return ir::transpose(x, order);
}

Value squeeze(Value x, const Ints& dims) {
  Ints dropped = Checker("squeeze", x).axes(dims, x.rank());
  std::erase_if(dropped, [&](int64_t axis) { return x.shape()[axis] != 1; });
  return ir::reshape(x, ir::pick(x.shape(), ir::other_axes(x.rank(), dropped)));
}

Value unsqueeze(Value x, int64_t dim) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + Checker("unsqueeze", x).axis(dim, x.rank() + 1), 1);
  return ir::reshape(x, shape);
}

Value expand(Value x, const Ints& size) {
  const Checker check("expand", x);
  const int64_t added = std::ssize(size) - x.rank();
  Shape shape = size;
  bool fits = added >= 0;
  for (int64_t axis = 0; fits && axis < x.rank(); ++axis) {
    if (size[added + axis] == -1) shape[added + axis] = x.shape()[axis];
    fits = x.shape()[axis] == 1 || x.shape()[axis] == shape[added + axis];
  }
  check(fits && is_valid_shape(shape), "the input {} cannot expand to {}", to_string(x.shape()),
        to_string(size));
  return broadcast_to(x, shape);
}

Value narrow(Value x, int64_t dim, int64_t start, int64_t length) {
  const Checker check("narrow", x);
  const int64_t axis = axis_of(check, x, dim);
  const int64_t size = x.shape()[axis];
  const int64_t first = index_in(check, start, size);
  check(length > 0 && length <= size - first, "{} elements from {} on do not fit in an axis of size {}",
        length, start, size);
  return ir::slice_axis(x, axis, first, first + length);
}

Value slice(Value x, int64_t dim, int64_t start, int64_t end, int64_t step) {
  const Checker check("slice", x);
  const int64_t axis = axis_of(check, x, dim);
  const int64_t size = x.shape()[axis];
  const auto clip = [&](int64_t bound) {
    return std::clamp<int64_t>(bound < 0 ? bound + size : bound, 0, size);
  };
  check(step > 0, "'step' must be positive, but is {}", step);
  check(clip(start) < clip(end), "{}:{} takes nothing from an axis of size {}", start, std::min(end, size),
        size);
  return ir::slice_axis(x, axis, clip(start), clip(end), std::min(step, size));
}

Value select(Value x, int64_t dim, int64_t index) {
  const Checker check("select", x);
  const int64_t axis = axis_of(check, x, dim);
  const int64_t position = index_in(check, index, x.shape()[axis]);
  return ops::squeeze(ir::slice_axis(x, axis, position, position + 1), {axis});
}

Value cat(const Values& tensors, int64_t dim) {
  const Checker check("cat", tensors.at(0));
  return join(check, tensors, axis_of(check, tensors[0], dim));
}

Value stack(const Values& tensors, int64_t dim) {
  const Checker check("stack", tensors.at(0));
  const int64_t axis = check.axis(dim, tensors[0].rank() + 1);
  Values parts;
  for (const Value part : tensors) {
    check(part.shape() == tensors[0].shape(), "the shapes {} and {} must be the same",
          to_string(tensors[0].shape()), to_string(part.shape()));
    parts.push_back(ops::unsqueeze(part, axis));
  }
  return join(check, parts, axis);
}

}  // namespace gradplan::ops

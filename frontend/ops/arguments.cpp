#include "frontend/ops/arguments.h"

#include <array>

namespace gradplan::ops {
namespace {

constexpr std::array kPromotionOrder{DType::boolean, DType::u8,   DType::i32, DType::i64,
                                     DType::f16,     DType::bf16, DType::f32, DType::f64};

int kind_of(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

ir::Builder& builder_of(const Arguments& arguments) {
  for (const Argument& argument : arguments) {
    if (argument.tensor) return argument.tensor.builder();
  }
  internal_error("an operator was called without a tensor");
}

}  // namespace

Checker::Checker(std::string name, const Arguments& arguments)
    : Checker(std::move(name), builder_of(arguments)) {}

void Checker::fail(const std::string& message) const {
  user_error(builder_.location, "{}: {}", name_, message);
}

int64_t Checker::axis(int64_t dim, int64_t rank) const {
  const int64_t count = std::max<int64_t>(rank, 1);
  (*this)(dim >= -count && dim < count, "dim {} is out of range: it must be from {} to {}", dim, -count,
          count - 1);
  return dim < 0 ? dim + count : dim;
}

Ints Checker::axes(const Ints& dims, int64_t rank) const {
  Ints axes;
  for (const int64_t dim : dims) {
    const int64_t next = axis(dim, rank);
    (*this)(!ir::contains(axes, next), "dim {} is listed twice", next);
    axes.push_back(next);
  }
  if (dims.empty() || rank == 0) return ir::axis_range(0, rank);
  std::ranges::sort(axes);
  return axes;
}

Ints Checker::per_axis(std::string_view what, const Ints& values, int64_t count, int64_t minimum) const {
  (*this)(values.size() == 1 || std::ssize(values) == count,
          "'{}' has {} entries, but there are {} spatial axes", what, values.size(), count);
  for (const int64_t value : values) {
    (*this)(value >= minimum, "'{}' must be at least {}, but is {}", what, minimum, value);
    (*this)(value <= kMaxElements, "'{}' is too large: {}", what, value);
  }
  return values.size() == 1 ? Ints(count, values[0]) : values;
}

int64_t Checker::span(int64_t count, int64_t step) const {
  (*this)(count - 1 <= kMaxElements / step, "{} steps of {} make a size that is too large", count, step);
  return (count - 1) * step + 1;
}

void Checker::floating(Value x) const {
  (*this)(is_float(x.dtype()), "needs a float input, but has {}; convert it with 'to'", to_string(x.type()));
}

void Checker::image(Value x, int64_t spatial) const {
  (*this)(x.rank() == spatial + 1 || x.rank() == spatial + 2,
          "the input needs {} axes (batch, channels and {} spatial), or {} without the batch, but is {}",
          spatial + 2, spatial, spatial + 1, to_string(x.type()));
  floating(x);
}

void Checker::companion(std::string_view what, Value other, Value x, const Shape& shape) const {
  if (!other) return;
  const TensorType expected{x.dtype(), shape};
  (*this)(other.type() == expected, "the input {} needs a {} of {}, but it is {}", to_string(x.type()), what,
          to_string(expected), to_string(other.type()));
}

DType result_type(const Arguments& arguments) {
  // A higher kind (bool, integer, float) always wins. Within one, a tensor with axes outranks one without,
  // which outranks a number, and only then does width count.
  const auto priority = [](const Argument& argument) {
    const int standing = !argument.tensor ? 0 : argument.tensor.rank() == 0 ? 1 : 2;
    return std::tuple(kind_of(argument.dtype), standing, ir::position_of(kPromotionOrder, argument.dtype));
  };
  return std::ranges::max_element(arguments, {}, priority)->dtype;
}

Shape broadcast_shapes(const Checker& check, const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t back = 1; back <= shorter.size(); ++back) {
    int64_t& size = shape[shape.size() - back];
    const int64_t other = shorter[shorter.size() - back];
    check(size == other || size == 1 || other == 1,
          "the shapes {} and {} do not broadcast: they differ in dim -{}", to_string(a), to_string(b), back);
    size = std::max(size, other);
  }
  return shape;
}

Value broadcast_to(Value x, const Shape& shape) {
  const int64_t added = std::ssize(shape) - x.rank();
  Ints kept;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (x.shape()[axis] == shape[added + axis]) kept.push_back(added + axis);
  }
  return ir::broadcast(ir::reshape(x, ir::pick(shape, kept)), shape, kept);
}

Value fit_to(Value x, const Shape& shape) {
  const int64_t extra = std::max<int64_t>(x.rank() - std::ssize(shape), 0);
  return broadcast_to(ir::reshape(x, {x.shape().begin() + extra, x.shape().end()}), shape);
}

Value materialize(ir::Builder& builder, const Argument& argument, const TensorType& type) {
  if (argument.tensor) return broadcast_to(ir::convert(argument.tensor, type.dtype), type.shape);
  if (is_float(argument.dtype)) return ir::constant(builder, type, argument.real);
  return ir::constant(builder, type, ir::make_scalar(type.dtype, argument.integer));
}

Values unify(const Checker& check, const Arguments& arguments, DType dtype) {
  TensorType type{dtype, {}};
  for (const Argument& argument : arguments) {
    if (argument.tensor) type.shape = broadcast_shapes(check, type.shape, argument.tensor.shape());
  }
  Values values;
  for (const Argument& argument : arguments) values.push_back(materialize(check.builder(), argument, type));
  return values;
}

Value scale_and_shift(Value x, const Affine& affine, const Ints& axes) {
  if (affine.weight) x = x * ir::broadcast(affine.weight, x.shape(), axes);
  if (affine.bias) x = x + ir::broadcast(affine.bias, x.shape(), axes);
  return x;
}

}  // namespace gradplan::ops

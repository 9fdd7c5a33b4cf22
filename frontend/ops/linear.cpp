#include "frontend/ops/arguments.h"

namespace gradplan::ops {
namespace {

/// Names a batch axis in an equation. The other axes take letters from the end of the alphabet.
char batch_letter(int64_t axis) { return static_cast<char>('a' + axis); }

/// One side of a `dot`.
struct Factor {
  Value value;
  std::string letters;
};

/// Drops the batch axes along which `x` would be broadcast, so that they belong to the other factor alone.
Factor factor(Value x, const Shape& batch, const std::string& matrix_letters) {
  const int64_t own = x.rank() - std::ssize(matrix_letters);
  std::string letters;
  Shape shape;
  for (int64_t axis = 0; axis < own; ++axis) {
    const int64_t place = std::ssize(batch) - own + axis;
    if (x.shape()[axis] != batch[place]) continue;
    letters += batch_letter(place);
    shape.push_back(batch[place]);
  }
  shape.insert(shape.end(), x.shape().begin() + own, x.shape().end());
  return {ir::reshape(x, shape), letters + matrix_letters};
}

Shape batch_shape(Value x) { return {x.shape().begin(), x.shape().end() - std::min<int64_t>(x.rank(), 2)}; }

std::string batch_letters(int64_t count) {
  std::string letters;
  for (int64_t axis = 0; axis < count; ++axis) letters += batch_letter(axis);
  return letters;
}

}  // namespace

Value linear(Value x, Value weight, Value bias) {
  const Checker check("linear", x);
  check.floating(x);
  check(x.rank() > 0, "the input needs an axis of features, but is a scalar");
  check(weight.rank() == 2, "the weight must be [out_features,in_features], but is {}",
        to_string(weight.shape()));
  check(x.shape().back() == weight.shape()[1], "the input {} has {} features but the weight {} takes {}",
        to_string(x.shape()), x.shape().back(), to_string(weight.shape()), weight.shape()[1]);
  check.companion("weight", weight, x, weight.shape());
  check.companion("bias", bias, x, {weight.shape()[0]});
  const Value y = ir::dot(x, weight, fmt::format("{0}x,yx->{0}y", batch_letters(x.rank() - 1)));
  return scale_and_shift(y, {.bias = bias}, {y.rank() - 1});
}

Value matmul(Value x, Value y) {
  const Checker check("matmul", x);
  check.floating(x);
  check(x.dtype() == y.dtype() && x.rank() > 0 && y.rank() > 0,
        "needs two tensors with axes and one dtype, but has {} and {}", to_string(x.type()),
        to_string(y.type()));
  const int64_t rows = y.shape()[std::max<int64_t>(y.rank() - 2, 0)];
  check(x.shape().back() == rows, "the left {} has {} columns but the right {} has {} rows",
        to_string(x.shape()), x.shape().back(), to_string(y.shape()), rows);
  const Shape batch = broadcast_shapes(check, batch_shape(x), batch_shape(y));
  const std::string row = x.rank() > 1 ? "x" : "";
  const std::string column = y.rank() > 1 ? "z" : "";
  const Factor left = factor(x, batch, row + "y");
  const Factor right = factor(y, batch, "y" + column);
  return ir::dot(left.value, right.value,
                 left.letters + "," + right.letters + "->" + batch_letters(std::ssize(batch)) + row + column);
}

}  // namespace gradplan::ops

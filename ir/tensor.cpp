#include "ir/tensor.h"

#include <cmath>
#include <limits>

namespace gradplan::ir {

Scalar make_scalar(DType dtype, double value) {
  if (is_float(dtype)) return {.real = value};
  if (dtype == DType::boolean) return {.integer = value != 0 ? 1 : 0};
  if (std::isnan(value)) return {};
  if (value >= 0x1p63) return make_scalar(dtype, std::numeric_limits<int64_t>::max());
  if (value <= -0x1p63) return make_scalar(dtype, std::numeric_limits<int64_t>::min());
  return make_scalar(dtype, static_cast<int64_t>(value));
}

Scalar make_scalar(DType dtype, int64_t value) {
  switch (dtype) {
    case DType::i64: return {.integer = value};
    case DType::i32: return {.integer = static_cast<int32_t>(value)};
    case DType::u8: return {.integer = static_cast<uint8_t>(value)};
    case DType::boolean: return {.integer = value != 0 ? 1 : 0};
    default: return {.real = static_cast<double>(value)};
  }
}

int64_t Tensor::offset(const Ints& index) const {
  int64_t position = 0;
  for (size_t axis = 0; axis < index.size(); ++axis) position = position * type.shape[axis] + index[axis];
  return position;
}

void for_each_index(const Shape& shape, const std::function<void(const Ints&)>& visit) {
  Ints index(shape.size(), 0);
  for (int64_t remaining = element_count(shape); remaining > 0; --remaining) {
    visit(index);
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
    }
  }
}

Tensor generate(const TensorType& type, const std::function<Scalar(const Ints&)>& element) {
  Tensor tensor(type);
  auto next = tensor.elements.begin();
  for_each_index(type.shape, [&](const Ints& index) { *next++ = element(index); });
  return tensor;
}

}  // namespace gradplan::ir

#include "runtime/io/host_tensor.h"

#include "runtime/io/encoding.h"
#include "support/error.h"

namespace gradplan::io {

HostTensor HostTensor::zeros(const TensorType& type) { return {type, std::vector<std::byte>(type.bytes())}; }

HostTensor HostTensor::from_values(const TensorType& type, std::span<const double> values) {
  internal_check(std::ssize(values) == type.elements(), "{} values for {}", values.size(), to_string(type));
  HostTensor tensor = zeros(type);
  tensor.set_values(0, values);
  return tensor;
}

HostTensor HostTensor::from_strided(const TensorType& type, const std::byte* data, Strides strides) {
  HostTensor tensor = zeros(type);
  copy_strided(type.shape, byte_size(type.dtype), data, strides, tensor.data.data(),
               row_major_strides(type.shape));
  return tensor;
}

double HostTensor::value(int64_t position) const {
  return element_value(&data.at(position * byte_size(type.dtype)), encoding_of(type.dtype));
}

std::vector<double> HostTensor::values() const {
  std::vector<double> result(type.elements());
  for (int64_t i = 0; i < std::ssize(result); ++i) result[i] = value(i);
  return result;
}

void HostTensor::set_values(int64_t position, std::span<const double> values) {
  internal_check(position >= 0 && position + std::ssize(values) <= type.elements(), "values out of range");
  const auto failed = convert(std::as_bytes(values).data(), encoding_of(DType::f64), std::ssize(values),
                              data.data() + position * byte_size(type.dtype), type.dtype);
  if (failed) user_error("{} cannot hold {}", to_string(type.dtype), values[*failed]);
}

std::vector<int64_t> unravel(int64_t position, const Shape& shape) {
  std::vector<int64_t> index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    index[axis] = position % shape[axis];
    position /= shape[axis];
  }
  return index;
}

}  // namespace gradplan::io

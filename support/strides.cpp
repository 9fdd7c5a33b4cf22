#include "support/strides.h"

#include <cstring>

namespace gradplan {

bool is_row_major(const Shape& shape, Strides strides) {
  int64_t dense = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != dense) return false;
    dense *= shape[axis];
  }
  return true;
}

int64_t spanned_bytes(const TensorType& type, Strides strides) {
  int64_t last = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) last += (type.shape[axis] - 1) * strides[axis];
  return (last + 1) * byte_size(type.dtype);
}

void copy_strided(std::span<const int64_t> shape, int64_t element_bytes, const std::byte* from,
                  Strides from_strides, std::byte* to, Strides to_strides) {
  if (shape.empty()) {
    std::memcpy(to, from, element_bytes);
  } else if (shape.size() == 1 && from_strides[0] == 1 && to_strides[0] == 1) {
    std::memcpy(to, from, shape[0] * element_bytes);
  } else {
    for (int64_t i = 0; i < shape[0]; ++i) {
      copy_strided(shape.subspan(1), element_bytes, from + i * from_strides[0] * element_bytes,
                   from_strides.subspan(1), to + i * to_strides[0] * element_bytes, to_strides.subspan(1));
    }
  }
}

}  // namespace gradplan

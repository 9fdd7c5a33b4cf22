#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "support/tensor_type.h"

namespace gradplan {

/// In elements, one for each axis.
using Strides = std::span<const int64_t>;

/// Whether the strides lay the elements out densely in row-major order.
bool is_row_major(const Shape& shape, Strides strides);

/// The bytes from a tensor's first element to the end of its last.
int64_t spanned_bytes(const TensorType& type, Strides strides);

/// Copies every element of a tensor from one layout to another. Allocates nothing.
void copy_strided(std::span<const int64_t> shape, int64_t element_bytes, const std::byte* from,
                  Strides from_strides, std::byte* to, Strides to_strides);

}  // namespace gradplan

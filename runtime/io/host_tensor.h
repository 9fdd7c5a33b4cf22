#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "support/strides.h"
#include "support/tensor_type.h"

namespace gradplan::io {

/// Fills `bytes` with a tensor's elements from the row-major position `first` on. Calls come in order.
using ElementSource = std::function<void(int64_t first, std::span<std::byte> bytes)>;

/// A dense, row-major tensor in this process's memory.
struct HostTensor {
  TensorType type;
  std::vector<std::byte> data;

  static HostTensor zeros(const TensorType& type);
  /// Floats round to the nearest. Throws UserError for a value that the dtype cannot hold.
  static HostTensor from_values(const TensorType& type, std::span<const double> values);
  /// Copies from memory with any layout.
  static HostTensor from_strided(const TensorType& type, const std::byte* data, Strides strides);

  /// The element at a row-major position, rounded to a double.
  double value(int64_t position) const;
  std::vector<double> values() const;
  /// Sets the elements from `position` on, as from_values() does.
  void set_values(int64_t position, std::span<const double> values);

  bool operator==(const HostTensor&) const = default;
};

/// The index of the element at a row-major position.
std::vector<int64_t> unravel(int64_t position, const Shape& shape);

}  // namespace gradplan::io

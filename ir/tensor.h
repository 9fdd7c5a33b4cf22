#pragma once

#include <functional>
#include <vector>

#include "ir/attributes.h"
#include "support/tensor_type.h"

namespace gradplan::ir {

/// One element. Every float type uses `real`, at f64 precision; integers and booleans use `integer`.
struct Scalar {
  double real = 0;
  int64_t integer = 0;
};

/// `value` as an element of `dtype`. Integers wrap; floats truncate toward zero, saturate at i64's range and
/// then wrap, and NaN becomes 0.
Scalar make_scalar(DType dtype, double value);
Scalar make_scalar(DType dtype, int64_t value);

/// A row-major tensor of the reference interpreter.
struct Tensor {
  TensorType type;
  std::vector<Scalar> elements;

  Tensor() = default;
  explicit Tensor(TensorType tensor_type, Scalar fill = {})
      : type(std::move(tensor_type)), elements(type.elements(), fill) {}

  Scalar& at(const Ints& index) { return elements[offset(index)]; }
  const Scalar& at(const Ints& index) const { return elements[offset(index)]; }

 private:
  int64_t offset(const Ints& index) const;
};

/// Visits every index of `shape` in row-major order.
void for_each_index(const Shape& shape, const std::function<void(const Ints&)>& visit);

/// The tensor whose element at each index is `element(index)`.
Tensor generate(const TensorType& type, const std::function<Scalar(const Ints&)>& element);

}  // namespace gradplan::ir

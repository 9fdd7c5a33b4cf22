#pragma once

#include <string>
#include <string_view>

#include "frontend/ops/ops.h"
#include "ir/axes.h"
#include "ir/ops.h"

/// How operators check, promote and broadcast their arguments.
namespace gradplan::ops {

/// Checks the arguments of one call. A failure is a UserError that names the operator.
class Checker {
 public:
  Checker(std::string name, ir::Builder& builder) : name_(std::move(name)), builder_(builder) {}
  Checker(std::string name, Value any) : Checker(std::move(name), any.builder()) {}
  Checker(std::string name, const Arguments& arguments);

  template <class... Args>
  void operator()(bool condition, fmt::format_string<Args...> format, Args&&... args) const {
    if (!condition) fail(fmt::format(format, std::forward<Args>(args)...));
  }

  ir::Builder& builder() const { return builder_; }

  /// `dim` counted from 0. As in PyTorch, a scalar accepts the dims of a vector.
  int64_t axis(int64_t dim, int64_t rank) const;
  /// The distinct axes that `dims` names, in ascending order. None means all.
  Ints axes(const Ints& dims, int64_t rank) const;
  /// `values` with an entry for each of `count` axes.
  Ints per_axis(std::string_view what, const Ints& values, int64_t count, int64_t minimum) const;
  /// The extent of `count` positions that lie `step` apart.
  int64_t span(int64_t count, int64_t step) const;

  void floating(Value x) const;
  /// That `x` is a float tensor of channels and `spatial` more axes, with or without a batch axis.
  void image(Value x, int64_t spatial) const;
  /// That `other`, unless it is None, has the dtype of `x` and this shape.
  void companion(std::string_view what, Value other, Value x, const Shape& shape) const;

 private:
  [[noreturn]] void fail(const std::string& message) const;

  std::string name_;
  ir::Builder& builder_;
};

/// What an operator that needs floats makes of `dtype`.
inline DType float_type(DType dtype) { return is_float(dtype) ? dtype : DType::f32; }
inline Value as_float(Value x) { return ir::convert(x, float_type(x.dtype())); }
/// As in PyTorch, a scalar is indexed like a vector of one element.
inline Value with_an_axis(Value x) { return x.rank() == 0 ? ir::reshape(x, {1}) : x; }

inline bool is_one(const Argument& argument) { return !argument.tensor && argument.real == 1; }

Shape broadcast_shapes(const Checker& check, const Shape& a, const Shape& b);
/// `shape` must be one that `x` broadcasts to.
Value broadcast_to(Value x, const Shape& shape);
/// As broadcast_to, for a value that is assigned: it may have more leading axes, of size one.
Value fit_to(Value x, const Shape& shape);
/// The argument as a tensor of this type.
Value materialize(ir::Builder& builder, const Argument& argument, const TensorType& type);
/// The arguments as tensors of this dtype and one shape.
Values unify(const Checker& check, const Arguments& arguments, DType dtype);

/// x * weight + bias, where those two have the given axes of `x`, or are None.
Value scale_and_shift(Value x, const Affine& affine, const Ints& axes);

}  // namespace gradplan::ops

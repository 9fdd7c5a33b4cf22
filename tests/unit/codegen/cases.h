#pragma once

#include <ostream>

#include "ir/ops.h"
#include "tests/unit/codegen/differential.h"

namespace gradplan::test {

/// Shorthand for writing a test program.
class Program {
 public:
  Program(ir::Module& module, ir::Builder& builder) : module_(module), builder_(builder) {}

  ir::Value in(const Shape& shape, DType dtype = DType::f32) {
    return input(builder_, fmt::format("x{}", names_++), {dtype, shape});
  }
  ir::Value state(const Shape& shape) {
    module_.state.push_back({fmt::format("s{}", names_++), {DType::f32, shape}});
    return read(builder_, module_.state.back());
  }
  void out(const ir::Values& values) {
    for (const ir::Value value : values) output(fmt::format("y{}", names_++), value);
  }
  void with_gradients(ir::Value y, const ir::Values& inputs) {
    out({y});
    out(grad({y}, inputs, {in(y.shape(), y.dtype())}));
  }
  ir::Value product(const Shape& lhs, const Shape& rhs, const std::string& equation,
                    DType dtype = DType::f32) {
    const ir::Value left = in(lhs, dtype);
    return dot(left, in(rhs, dtype), equation);
  }
  /// With a bias, an activation and every gradient.
  /// The compiler chooses the layout of an image that `is_computed`.
  void convolution(const Shape& x_shape, const Shape& weight_shape, const ir::ConvGeometry& geometry,
                   bool is_computed = false) {
    Shape shape{x_shape[0], weight_shape[0]};
    for (size_t i = 0; i < geometry.stride.size(); ++i) {
      const int64_t span = (weight_shape[2 + i] - 1) * geometry.dilation[i] + 1;
      shape.push_back((x_shape[2 + i] + 2 * geometry.padding[i] - span) / geometry.stride[i] + 1);
    }
    const ir::Values inputs{in(x_shape), in(weight_shape), in({shape[1]})};
    const ir::Value image = is_computed ? softplus(inputs[0]) : inputs[0];
    with_gradients(softplus(conv(image, inputs[1], geometry, shape) + broadcast(inputs[2], shape, {1})),
                   inputs);
  }

 private:
  ir::Module& module_;
  ir::Builder& builder_;
  int64_t names_ = 0;
};

struct Case {
  const char* name;
  void (*build)(Program&);

  std::string text() const {
    return program_text([&](ir::Module& module, ir::Builder& builder) {
      Program program(module, builder);
      build(program);
    });
  }
};

inline void PrintTo(const Case& each, std::ostream* stream) { *stream << each.name; }

}  // namespace gradplan::test

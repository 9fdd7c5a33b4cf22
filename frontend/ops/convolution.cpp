#include "frontend/ops/arguments.h"

namespace gradplan::ops {
namespace {

/// Checks what both convolutions need, and gives the input a batch axis.
Value batched_input(const Checker& check, Value x, Value weight, int64_t spatial, int64_t groups) {
  check.image(x, spatial);
  check(weight.rank() == spatial + 2, "the weight needs {} axes, but is {}", spatial + 2,
        to_string(weight.shape()));
  check.companion("weight", weight, x, weight.shape());
  check(groups > 0 && weight.shape()[0] % groups == 0, "{} channels cannot be split into {} groups",
        weight.shape()[0], groups);
  return x.rank() == spatial + 2 ? x : ops::unsqueeze(x, 0);
}

void check_channels(const Checker& check, Value x, Value weight, int64_t expected) {
  check(x.shape()[1] == expected, "the input {} has {} channels but the weight {} takes {}",
        to_string(x.shape()), x.shape()[1], to_string(weight.shape()), expected);
}

ir::ConvGeometry geometry_of(const Checker& check, int64_t spatial, const ConvOptions& options) {
  return {.stride = check.per_axis("stride", options.stride, spatial, 1),
          .dilation = check.per_axis("dilation", options.dilation, spatial, 1),
          .padding = check.per_axis("padding", options.padding, spatial, 0),
          .groups = options.groups};
}

/// Adds the bias, and drops the batch axis again if `x` had none.
Value finish(const Checker& check, Value y, Value bias, Value x) {
  check.companion("bias", bias, x, {y.shape()[1]});
  y = scale_and_shift(y, {.bias = bias}, {1});
  return x.rank() == y.rank() ? y : ops::squeeze(y, {0});
}

}  // namespace

Value conv(Value x, Value weight, Value bias, int64_t spatial, const ConvOptions& options) {
  const Checker check(fmt::format("conv{}d", spatial), x);
  Value in = batched_input(check, x, weight, spatial, options.groups);
  check_channels(check, in, weight, weight.shape()[1] * options.groups);
  ir::ConvGeometry geometry = geometry_of(check, spatial, options);
  Shape shape{in.shape()[0], weight.shape()[0]};
  Ints amounts;
  for (int64_t i = 0; i < spatial; ++i) {
    const int64_t span = check.span(weight.shape()[2 + i], geometry.dilation[i]);
    check(!options.same_padding || geometry.stride[i] == 1, "padding \"same\" needs a stride of 1");
    const int64_t total = options.same_padding ? span - 1 : 2 * geometry.padding[i];
    const int64_t padded = in.shape()[2 + i] + total;
    check(span <= padded, "the kernel spans {}, but the padded input has a size of only {}", span, padded);
    shape.push_back((padded - span) / geometry.stride[i] + 1);
    geometry.padding[i] = total / 2;
    amounts.insert(amounts.begin(), {total / 2, total - total / 2});
  }
  if (options.padding_mode != PadMode::constant) {
    in = ops::pad(in, amounts, options.padding_mode, 0);
    geometry.padding.assign(spatial, 0);
  }
  return finish(check, ir::conv(in, weight, geometry, shape), bias, x);
}

Value conv_transpose(Value x, Value weight, Value bias, int64_t spatial, const ConvOptions& options) {
  const Checker check(fmt::format("conv_transpose{}d", spatial), x);
  const Value in = batched_input(check, x, weight, spatial, options.groups);
  check_channels(check, in, weight, weight.shape()[0]);
  const ir::ConvGeometry geometry = geometry_of(check, spatial, options);
  const Ints extra = check.per_axis("output_padding", options.output_padding, spatial, 0);
  Shape shape{in.shape()[0], weight.shape()[1] * options.groups};
  for (int64_t i = 0; i < spatial; ++i) {
    check(extra[i] < std::max(geometry.stride[i], geometry.dilation[i]),
          "'output_padding' must be less than the stride or the dilation, but is {}", extra[i]);
    const int64_t full = check.span(in.shape()[2 + i], geometry.stride[i]) +
                         check.span(weight.shape()[2 + i], geometry.dilation[i]) - 1 + extra[i];
    check(full > 2 * geometry.padding[i], "a padding of {} leaves nothing of an output of size {}",
          geometry.padding[i], full);
    shape.push_back(full - 2 * geometry.padding[i]);
  }
  return finish(check, ir::conv_input_grad(in, weight, geometry, shape), bias, x);
}

}  // namespace gradplan::ops

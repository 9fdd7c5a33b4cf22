#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"

/// PyTorch's stateless operators in IR ops, for every frontend. They follow PyTorch in names, broadcasting,
/// type promotion and negative dims, and at ties, zeros and overflow. Each builds through the builder that is
/// open on its operands, and throws UserError at that builder's location. A null Value stands for None.
///
/// Call them as ops::name: argument-dependent lookup also finds the stricter functions of ir/ops.h.
namespace gradplan::ops {

using ir::Ints;
using ir::Reals;
using ir::Value;
using ir::Values;

/// A tensor, or a Python number, which gives way to any tensor of its kind in type promotion. At least one
/// argument of each call is a tensor.
struct Argument {
  Argument(Value value) : tensor(value), dtype(value.dtype()) {}
  Argument(double value) : dtype(DType::f32), real(value) {}
  Argument(int64_t value) : dtype(DType::i64), real(static_cast<double>(value)), integer(value) {}
  Argument(bool value) : dtype(DType::boolean), real(value ? 1 : 0), integer(value ? 1 : 0) {}

  Value tensor;
  DType dtype;
  double real = 0;
  int64_t integer = 0;  ///< Unless the number is a float.
};

using Arguments = std::vector<Argument>;

/// The dtype that an operator promotes these arguments to.
DType result_type(const Arguments& arguments);

// elementwise.cpp
/// x + alpha * y and x - alpha * y
Value add(const Argument& x, const Argument& y, const Argument& alpha = int64_t{1});
Value sub(const Argument& x, const Argument& y, const Argument& alpha = int64_t{1});
Value mul(const Argument& x, const Argument& y);
Value div(const Argument& x, const Argument& y);
Value pow(const Argument& x, const Argument& exponent);
Value maximum(const Argument& x, const Argument& y);
Value minimum(const Argument& x, const Argument& y);
Value clamp(Value x, const std::optional<Argument>& min, const std::optional<Argument>& max);
Value lerp(const Argument& start, const Argument& end, const Argument& weight);
Value where(Value condition, const Argument& x, const Argument& y);
Value to(Value x, DType dtype);

Value neg(Value x);
Value abs(Value x);
Value sign(Value x);
Value floor(Value x);
Value square(Value x);
Value reciprocal(Value x);
Value sqrt(Value x);
Value rsqrt(Value x);
Value exp(Value x);
Value expm1(Value x);
Value log(Value x);
Value log1p(Value x);
Value erf(Value x);
Value sin(Value x);
Value cos(Value x);

Value eq(const Argument& x, const Argument& y);
Value ne(const Argument& x, const Argument& y);
Value lt(const Argument& x, const Argument& y);
Value le(const Argument& x, const Argument& y);
Value gt(const Argument& x, const Argument& y);
Value ge(const Argument& x, const Argument& y);
Value logical_and(const Argument& x, const Argument& y);
Value logical_or(const Argument& x, const Argument& y);
Value logical_xor(const Argument& x, const Argument& y);
Value logical_not(Value x);
Value isnan(Value x);
Value isfinite(Value x);

// activations.cpp
enum class GeluApproximation : uint8_t { none, tanh };

Value relu(Value x);
Value leaky_relu(Value x, double negative_slope);
Value elu(Value x, double alpha);
Value gelu(Value x, GeluApproximation approximate);
Value silu(Value x);
Value sigmoid(Value x);
Value tanh(Value x);
Value softplus(Value x, double beta, double threshold);
Value log_sigmoid(Value x);
Value softmax(Value x, int64_t dim);
Value log_softmax(Value x, int64_t dim);

// shapes.cpp
Value reshape(Value x, const Ints& shape);
Value flatten(Value x, int64_t start_dim, int64_t end_dim);
Value permute(Value x, const Ints& dims);
Value transpose(Value x, int64_t dim0, int64_t dim1);
/// No `dims` means all.
Value squeeze(Value x, const Ints& dims);
Value unsqueeze(Value x, int64_t dim);
Value expand(Value x, const Ints& size);
Value narrow(Value x, int64_t dim, int64_t start, int64_t length);
/// start:end:step, whose bounds are clipped as in Python.
Value slice(Value x, int64_t dim, int64_t start, int64_t end, int64_t step);
Value select(Value x, int64_t dim, int64_t index);
Value cat(const Values& tensors, int64_t dim);
Value stack(const Values& tensors, int64_t dim);

// resampling.cpp
enum class PadMode : uint8_t { constant, reflect, replicate, circular };
enum class InterpolateMode : uint8_t { nearest, nearest_exact, linear, bilinear, trilinear, area, bicubic };

/// `size` or `scale_factor` is given, with one entry or one for each spatial axis. Beside a size, a factor
/// only places the samples.
struct InterpolateOptions {
  Ints size;
  Reals scale_factor;
  InterpolateMode mode = InterpolateMode::nearest;
  bool align_corners = false;
  bool antialias = false;
};

/// `amounts` has a (before, after) pair for each padded axis, from the last axis back.
Value pad(Value x, const Ints& amounts, PadMode mode, double value);
Value interpolate(Value x, const InterpolateOptions& options);
/// A constant with these row-major elements, or with the only one everywhere.
Value tensor(ir::Builder& builder, const TensorType& type, const Arguments& elements);

// reductions.cpp
struct Dims {
  Ints dim;  ///< None means all.
  bool keepdim = false;
};

Value sum(Value x, const Dims& dims);
Value mean(Value x, const Dims& dims);
Value amax(Value x, const Dims& dims);
Value amin(Value x, const Dims& dims);
Value logsumexp(Value x, const Dims& dims);
Value var(Value x, const Dims& dims, double correction);
/// torch.std
Value std_dev(Value x, const Dims& dims, double correction);
/// torch.linalg.vector_norm
Value norm(Value x, const Dims& dims, double p);
/// These take one dim, or none for a position in the flattened tensor.
Value argmax(Value x, const Dims& dims);
Value argmin(Value x, const Dims& dims);

// linear.cpp
Value linear(Value x, Value weight, Value bias);
Value matmul(Value x, Value y);

// convolution.cpp. Here and in pooling, `spatial` counts the spatial axes, a list has one entry or one for
// each of them, and the input's batch axis is optional.
struct ConvOptions {
  Ints stride{1};
  Ints padding{0};
  Ints dilation{1};
  int64_t groups = 1;
  bool same_padding = false;                 ///< conv only: padding="same".
  PadMode padding_mode = PadMode::constant;  ///< conv only.
  Ints output_padding{0};                    ///< conv_transpose only.
};

Value conv(Value x, Value weight, Value bias, int64_t spatial, const ConvOptions& options);
Value conv_transpose(Value x, Value weight, Value bias, int64_t spatial, const ConvOptions& options);

// pooling.cpp
struct PoolOptions {
  Ints kernel_size;
  Ints stride;  ///< None means `kernel_size`.
  Ints padding{0};
  bool ceil_mode = false;
  Ints dilation{1};                         ///< max_pool only.
  bool count_include_pad = true;            ///< avg_pool only.
  std::optional<int64_t> divisor_override;  ///< avg_pool only.
};

Value max_pool(Value x, int64_t spatial, const PoolOptions& options);
Value avg_pool(Value x, int64_t spatial, const PoolOptions& options);
Value adaptive_avg_pool(Value x, int64_t spatial, const Ints& output_size);

// normalization.cpp
struct Affine {
  Value weight;
  Value bias;
};

struct RunningStatistics {
  Value mean;
  Value var;
};

struct BatchNormResult {
  Value output;
  RunningStatistics running;  ///< After the call.
};

/// `running` may be None in training.
BatchNormResult batch_norm(Value x, const RunningStatistics& running, const Affine& affine, bool training,
                           const Argument& momentum, double eps);
Value layer_norm(Value x, const Shape& normalized_shape, const Affine& affine, double eps);
Value group_norm(Value x, int64_t num_groups, const Affine& affine, double eps);

// losses.cpp
enum class Reduction : uint8_t { none, mean, sum };

struct ClassLossOptions {
  Value weight;
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;
};

/// `target` holds labels, of which one out of range fails the call, or else class probabilities.
Value cross_entropy(Value logits, Value target, const ClassLossOptions& options, double label_smoothing);
Value nll_loss(Value log_probabilities, Value labels, const ClassLossOptions& options);
Value mse_loss(Value x, const Argument& target, Reduction reduction);
Value l1_loss(Value x, const Argument& target, Reduction reduction);
Value binary_cross_entropy_with_logits(Value logits, const Argument& target, Value weight, Value pos_weight,
                                       Reduction reduction);

// autograd.cpp
Value detach(Value x);
/// torch.autograd.grad with create_graph and allow_unused: the gradient is None for an input that `output`
/// does not depend on. `grad_output` may be None if `output` has one element.
Values grad(Value output, const Values& inputs, Value grad_output);

}  // namespace gradplan::ops

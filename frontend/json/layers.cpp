// The operators that own state, with the names, shapes and initial values of torch.nn's modules.

#include <cmath>

#include "frontend/json/call.h"
#include "frontend/ops/indexing.h"
#include "frontend/ops/normalization.h"

namespace gradplan::frontend {
namespace {

using ir::Value;

/// The size of an axis of the input, which the attribute `key` may state too. If there is no such axis, any
/// size will do: the operator is about to refuse the input.
int64_t input_size(const Call& call, int64_t axis, std::string_view key) {
  const Value x = call.tensor();
  if (axis < 0 || axis >= x.rank()) return 1;
  const int64_t size = x.shape()[axis];
  call[key].check(call[key].size(size) == size, "{}: '{}' is {}, but the input {} has {}", call.op_name(),
                  key, call[key].size(size), to_string(x.shape()), size);
  return size;
}

Value parameter(const Call& call, const std::string& name, const Shape& shape,
                const Initializer& initializer) {
  return call.state(name, {call.tensor().dtype(), shape}, StateRole::parameter, initializer);
}

/// The weight and bias of a linear map.
ops::Affine own_weights(const Call& call, const Shape& shape, int64_t outputs) {
  double fan_in = 1;
  for (size_t axis = 1; axis < shape.size(); ++axis) fan_in *= static_cast<double>(shape[axis]);
  const Initializer uniform{Initializer::Kind::uniform, -1 / std::sqrt(fan_in), 1 / std::sqrt(fan_in)};
  const Value weight = parameter(call, "weight", shape, uniform);
  return {weight, call["bias"].flag(true) ? parameter(call, "bias", {outputs}, uniform) : Value()};
}

/// The weight and bias that `args` gives, as torch.nn.functional takes them.
ops::Affine given_weights(const Call& call, const Names& layer_keys) {
  for (const std::string& key : layer_keys) {
    call[key].check(!call[key], "{}: '{}' does not apply when 'args' gives the weight", call.op_name(), key);
  }
  return {call.tensor(1), call.tensor(2)};
}

Value linear(const Call& call) {
  ops::Affine weights;
  if (call.tensor(1)) {
    weights = given_weights(call, {"in_features", "out_features", "bias"});
  } else {
    const int64_t outputs = call["out_features"].size();
    weights =
        own_weights(call, {outputs, input_size(call, call.tensor().rank() - 1, "in_features")}, outputs);
  }
  return ops::linear(call.tensor(), weights.weight, weights.bias);
}

ops::Affine conv_weights(const Call& call, int64_t spatial, int64_t groups, bool transposed) {
  if (call.tensor(1)) return given_weights(call, {"in_channels", "out_channels", "kernel_size", "bias"});
  const int64_t outputs = call["out_channels"].size();
  const int64_t inputs = input_size(call, call.tensor().rank() - spatial - 1, "in_channels");
  call["groups"].check(inputs % groups == 0 && outputs % groups == 0,
                       "{}: {} input and {} output channels cannot both be split into {} groups",
                       call.op_name(), inputs, outputs, groups);
  Shape shape = call["kernel_size"].integers(1);
  if (shape.size() == 1) shape.resize(spatial, shape[0]);
  call["kernel_size"].check(std::ssize(shape) == spatial,
                            "{}: 'kernel_size' has {} entries, but there are {} spatial axes", call.op_name(),
                            shape.size(), spatial);
  shape.insert(shape.begin(), {transposed ? inputs : outputs, (transposed ? outputs : inputs) / groups});
  return own_weights(call, shape, outputs);
}

Value convolution(const Call& call, int64_t spatial, bool transposed) {
  ops::ConvOptions options{
      .stride = call["stride"].integers_or({1}, 1),
      .dilation = call["dilation"].integers_or({1}, 1),
      .groups = call["groups"].size(1),
      .padding_mode =
          call.choice("padding_mode", {"zeros", "reflect", "replicate", "circular"}, ops::PadMode::constant),
      .output_padding = call["output_padding"].integers_or({0}, 0)};
  const Field padding = call["padding"];
  if (!transposed && padding.is_text()) {
    options.same_padding = padding.choice("padding", {"valid", "same"}) == 1;
  } else {
    options.padding = padding.integers_or({0}, 0);
  }
  const ops::Affine weights = conv_weights(call, spatial, options.groups, transposed);
  return (transposed ? ops::conv_transpose : ops::conv)(call.tensor(), weights.weight, weights.bias, spatial,
                                                        options);
}

ops::Affine affine(const Call& call, std::string_view key, const Shape& shape) {
  if (!call[key].flag(true)) return {};
  const Value weight = parameter(call, "weight", shape, {.a = 1});
  return {weight, call["bias"].flag(true) ? parameter(call, "bias", shape, {}) : Value()};
}

double eps(const Call& call) {
  const double value = call["eps"].real(1e-5);
  call["eps"].check(value >= 0, "{}: 'eps' must not be negative, but is {}", call.op_name(), value);
  return value;
}

Value batch_norm(const Call& call) {
  const Value x = call.tensor();
  const TensorType channels{x.dtype(), {input_size(call, 1, "num_features")}};
  const ops::Affine weights = affine(call, "affine", channels.shape);
  const bool training = call.training();
  ops::Argument momentum = call["momentum"].real(0.1);
  if (!call["track_running_stats"].flag(true))
    return ops::batch_norm(x, {}, weights, true, momentum, eps(call)).output;

  const ops::RunningStatistics running{call.state("running_mean", channels, StateRole::buffer, {}),
                                       call.state("running_var", channels, StateRole::buffer, {.a = 1})};
  const Value batches =
      ops::add(call.state("num_batches_tracked", {DType::i64, {}}, StateRole::buffer, {}), int64_t{1});
  if (call["momentum"].is_null()) momentum = ops::reciprocal(ops::to(batches, x.dtype()));
  const ops::BatchNormResult result = ops::batch_norm(x, running, weights, training, momentum, eps(call));
  if (training) {
    call.assign("running_mean", result.running.mean);
    call.assign("running_var", result.running.var);
    call.assign("num_batches_tracked", batches);
  }
  return result.output;
}

Shape normalized_shape(const Call& call) {
  const Value x = call.tensor();
  return call["normalized_shape"].integers_or({x.rank() > 0 ? x.shape().back() : 1}, 1);
}

Value layer_norm(const Call& call) {
  const Shape shape = normalized_shape(call);
  return ops::layer_norm(call.tensor(), shape, affine(call, "elementwise_affine", shape), eps(call));
}

Value group_norm(const Call& call) {
  const ops::Affine weights = affine(call, "affine", {input_size(call, 1, "num_channels")});
  return ops::group_norm(call.tensor(), call["num_groups"].size(), weights, eps(call));
}

Value rms_norm(const Call& call) {
  const Value x = call.tensor();
  const Shape shape = normalized_shape(call);
  const Value weight =
      call["elementwise_affine"].flag(true) ? parameter(call, "weight", shape, {.a = 1}) : Value();
  return ops::rms_norm(x, shape, weight, call["eps"] ? std::optional(eps(call)) : std::nullopt);
}

Value embedding(const Call& call) {
  const Field padding = call["padding_idx"];
  Value weight;
  if (call.tensor(1)) {
    weight = given_weights(call, {"num_embeddings", "embedding_dim", "dtype"}).weight;
  } else {
    padding.check(
        !padding,
        "embedding: 'padding_idx' needs the weight in 'args', since that row would have to start at zero");
    const TensorType type{call["dtype"] ? call["dtype"].dtype() : DType::f32,
                          {call["num_embeddings"].size(), call["embedding_dim"].size()}};
    call["dtype"].check(is_float(type.dtype), "embedding: the weight needs a float type, not {}",
                        to_string(type.dtype));
    weight = call.state("weight", type, StateRole::parameter, {Initializer::Kind::normal, 0, 1});
  }
  const int64_t rows = weight.rank() > 0 ? weight.shape()[0] : 1;
  const int64_t row = padding.integer(0);
  padding.check(row >= -rows && row < rows, "embedding: 'padding_idx' is {}, but there are {} rows", row,
                rows);
  return ops::embedding(weight, call.tensor(), padding ? (row + rows) % rows : -1);
}

std::vector<Operator> make_layers() {
  std::vector<Operator> table{
      {"linear", {1, 3}, {"in_features", "out_features", "bias"}, linear},
      {"batch_norm",
       {1},
       {"num_features", "eps", "momentum", "affine", "track_running_stats", "training"},
       batch_norm},
      {"layer_norm", {1}, {"normalized_shape", "eps", "elementwise_affine", "bias"}, layer_norm},
      {"rms_norm", {1}, {"normalized_shape", "eps", "elementwise_affine"}, rms_norm},
      {"embedding", {1, 2}, {"num_embeddings", "embedding_dim", "padding_idx", "dtype"}, embedding},
      {"group_norm", {1}, {"num_groups", "num_channels", "eps", "affine"}, group_norm}};
  for (const int64_t spatial : {2, 1, 3}) {  // In the order in which to suggest them.
    for (const bool transposed : {false, true}) {
      table.push_back({fmt::format("conv{}{}d", transposed ? "_transpose" : "", spatial),
                       {1, 3},
                       {"in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation",
                        "groups", "bias", transposed ? "output_padding" : "padding_mode"},
                       [=](const Call& call) { return convolution(call, spatial, transposed); }});
    }
  }
  for (Operator& each : table) each.is_layer = true;
  return table;
}

}  // namespace

const std::vector<Operator>& layers() {
  static const std::vector<Operator> table = make_layers();
  return table;
}

}  // namespace gradplan::frontend

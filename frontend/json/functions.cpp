// The operators without state, with the attributes and defaults of torch and torch.nn.functional.

#include "frontend/json/call.h"
#include "frontend/ops/activations.h"
#include "frontend/ops/indexing.h"
#include "frontend/ops/math.h"
#include "frontend/ops/products.h"
#include "frontend/ops/rearranging.h"
#include "ir/ops.h"

namespace gradplan::frontend {
namespace {

using ir::Value;
using ops::Argument;

Operator unary(const char* name, Value (*function)(Value)) {
  return {name, {1}, {}, [function](const Call& call) { return function(call.tensor()); }};
}

Operator binary(const char* name, Value (*function)(const Argument&, const Argument&)) {
  return {
      name, {2}, {}, [function](const Call& call) { return function(call.argument(0), call.argument(1)); }};
}

Operator scaling(const char* name, Value (*function)(const Argument&, const Argument&, const Argument&)) {
  return {name, {2}, {"alpha"}, [function](const Call& call) {
            const Argument alpha = call.argument_at("alpha").value_or(int64_t{1});
            return function(call.argument(0), call.argument(1), alpha);
          }};
}

Operator along_dim(const char* name, Value (*function)(Value, int64_t)) {
  return {name, {1}, {"dim"}, [function](const Call& call) {
            return function(call.tensor(), call["dim"].integer());
          }};
}

Operator joining(const char* name, Value (*function)(const ir::Values&, int64_t)) {
  return {name, kOneOrMore, {"dim"}, [function](const Call& call) {
            return function(call.tensors(), call["dim"].integer(0));
          }};
}

ops::Dims dims(const Call& call) { return {call["dim"].integers_or({}), call["keepdim"].flag(false)}; }

Operator reduction(const char* name, Value (*function)(Value, const ops::Dims&)) {
  return {name, {1}, {"dim", "keepdim"}, [function](const Call& call) {
            return function(call.tensor(), dims(call));
          }};
}

Operator spread_measure(const char* name, Value (*function)(Value, const ops::Dims&, double)) {
  return {name, {1}, {"dim", "keepdim", "correction", "unbiased"}, [function](const Call& call) {
            call["unbiased"].check(!call["unbiased"] || !call["correction"],
                                   "give 'correction' or 'unbiased', not both");
            return function(call.tensor(), dims(call),
                            call["correction"].real(call["unbiased"].flag(true) ? 1 : 0));
          }};
}

Operator dropout(const char* name, Value (*function)(ops::Generator&, Value, double, bool)) {
  return {name, {1}, {"p", "training"}, [function](const Call& call) {
            return function(call.generator(), call.tensor(), call["p"].real(0.5), call.training());
          }};
}

DType dtype_or(const Call& call, DType fallback) { return call["dtype"] ? call["dtype"].dtype() : fallback; }

Shape checked_shape(const Field& size) {
  Shape shape = size.integers(1);
  size.check(is_valid_shape(shape), "the shape {} is too large: the limit is 2^48 elements",
             to_string(shape));
  return shape;
}

using Draw = Value (ops::Generator::*)(const TensorType&);

Operator random(const char* name, Draw draw) {
  return {name, {0}, {"size", "dtype"}, [draw](const Call& call) {
            return (call.generator().*draw)({dtype_or(call, DType::f32), checked_shape(call["size"])});
          }};
}

Operator random_like(const char* name, Draw draw) {
  return {name, {1}, {"dtype"}, [draw](const Call& call) {
            return (call.generator().*draw)({dtype_or(call, call.tensor().dtype()), call.tensor().shape()});
          }};
}

ops::Reduction loss_reduction(const Call& call) {
  return call.choice("reduction", {"none", "mean", "sum"}, ops::Reduction::mean);
}

ops::ClassLossOptions class_loss_options(const Call& call) {
  return {call.value_at("weight"), call["ignore_index"].integer(-100), loss_reduction(call)};
}

// PyTorch only warns about a target of another shape, but [n,1] against [n] is never what was meant.
Operator regression_loss(const char* name, Value (*function)(Value, const Argument&, ops::Reduction)) {
  return {name, {2}, {"reduction"}, [=](const Call& call) {
            const Value target = call.argument(1).tensor;
            if (target && target.rank() > 0 && target.shape() != call.tensor().shape()) {
              user_error(call.location(), "{}: the input {} and the target {} must have the same shape", name,
                         to_string(call.tensor().shape()), to_string(target.shape()));
            }
            return function(call.tensor(), call.argument(1), loss_reduction(call));
          }};
}

ops::PoolOptions pool_options(const Call& call) {
  return {.kernel_size = call["kernel_size"].integers(1),
          .stride = call["stride"].integers_or({}, 1),
          .padding = call["padding"].integers_or({0}, 0),
          .ceil_mode = call["ceil_mode"].flag(false),
          .dilation = call["dilation"].integers_or({1}, 1),
          .count_include_pad = call["count_include_pad"].flag(true)};
}

Value interpolate(const Call& call) {
  ops::InterpolateOptions options{
      .size = call["size"].integers_or({}, 1),
      .mode = call.choice("mode",
                          {"nearest", "nearest-exact", "linear", "bilinear", "trilinear", "area", "bicubic"},
                          ops::InterpolateMode::nearest),
      .align_corners = call["align_corners"].flag(false)};
  if (call["scale_factor"]) {
    call["size"].check(!call["size"], "interpolate: give 'size' or 'scale_factor', not both");
    for (const Field& factor : call["scale_factor"].one_or_more())
      options.scale_factor.push_back(factor.real());
  }
  return ops::interpolate(call.tensor(), options);
}

/// Appends the numbers of nested lists, which must have this shape from `axis` on.
void collect(const Field& value, const Shape& shape, size_t axis, ops::Arguments& elements) {
  if (axis == shape.size()) {
    if (!value.literal()) value.reject("a number");
    elements.push_back(std::visit([](auto number) { return Argument(number); }, *value.literal()));
    return;
  }
  const std::vector<Field> items = value.items();
  value.check(std::ssize(items) == shape[axis],
              "the lists at one depth must be equally long, but have {} and {} items", shape[axis],
              items.size());
  for (const Field& item : items) collect(item, shape, axis + 1, elements);
}

Value constant(const Call& call) {
  Shape shape;
  for (Field list = call["value"]; list.is_list(); list = list.items().front()) {
    shape.push_back(std::ssize(list.items()));
    list.check(shape.back() > 0, "'value' cannot hold an empty list");
  }
  ops::Arguments elements;
  collect(call["value"], shape, 0, elements);
  if (call["size"]) shape = checked_shape(call["size"]);
  return ops::tensor(call.builder(), {dtype_or(call, ops::result_type(elements)), shape}, elements);
}

Value grad(const Call& call) {
  const Value gradient = ops::grad(call.tensor(0), {call.tensor(1)}, call.value_at("grad_outputs")).front();
  const bool allow_unused = call["allow_unused"].flag(false);
  const bool create_graph = call["create_graph"].flag(true);
  user_check(gradient || allow_unused, call.location(),
             "grad: the first argument does not depend on the second; set 'allow_unused' to get zeros");
  if (!gradient) return ir::full_like(call.tensor(1), 0);
  return create_graph ? gradient : ops::detach(gradient);
}

/// An operator with the results `values` and `indices`.
Operator selecting(const char* name, Names attributes, ops::Selection (*function)(const Call&)) {
  return {.name = name,
          .attributes = std::move(attributes),
          .build =
              [function](const Call& call) {
                const auto [values, indices] = function(call);
                return ir::Values{values, indices};
              },
          .results = {"values", "indices"}};
}

Value attention(const Call& call) {
  ops::AttentionOptions options{.attn_mask = call.value_at("attn_mask"),
                                .is_causal = call["is_causal"].flag(false),
                                .enable_gqa = call["enable_gqa"].flag(false)};
  if (call["scale"]) options.scale = call["scale"].real();
  const double p = call["dropout_p"].real(0);
  call["dropout_p"].check(p >= 0 && p <= 1, "'dropout_p' must be from 0 to 1, but is {}", p);
  if (call.training() && p > 0)
    options.dropout = [&](Value x) { return ops::dropout(call.generator(), x, p, true); };
  return ops::scaled_dot_product_attention(call.tensor(0), call.tensor(1), call.tensor(2), options);
}

std::vector<Operator> make_functions() {
  // clang-format off
  std::vector<Operator> table{
      scaling("add", ops::add), scaling("sub", ops::sub), binary("mul", ops::mul), binary("div", ops::div),
      binary("pow", ops::pow), binary("maximum", ops::maximum), binary("minimum", ops::minimum),
      unary("neg", ops::neg), unary("abs", ops::abs), unary("sign", ops::sign), unary("floor", ops::floor),
      unary("square", ops::square), unary("reciprocal", ops::reciprocal), unary("sqrt", ops::sqrt),
      unary("rsqrt", ops::rsqrt), unary("exp", ops::exp), unary("expm1", ops::expm1), unary("log", ops::log),
      unary("log1p", ops::log1p), unary("erf", ops::erf), unary("sin", ops::sin), unary("cos", ops::cos),
      {"clamp", {1}, {"min", "max"}, [](const Call& c) { return ops::clamp(c.tensor(), c.argument_at("min"), c.argument_at("max")); }},
      {"lerp", {3}, {}, [](const Call& c) { return ops::lerp(c.argument(0), c.argument(1), c.argument(2)); }},
      {"where", {3}, {}, [](const Call& c) { return ops::where(c.tensor(), c.argument(1), c.argument(2)); }},
      {"to", {1}, {"dtype"}, [](const Call& c) { return ops::to(c.tensor(), c["dtype"].dtype()); }},
      {"matmul", {2}, {}, [](const Call& c) { return ops::matmul(c.tensor(0), c.tensor(1)); }},
      {"einsum", kOneOrMore, {"equation"}, [](const Call& c) { return ops::einsum(c["equation"].text(), c.tensors()); }},
      unary("round", ops::round), unary("ceil", ops::ceil),

      binary("eq", ops::eq), binary("ne", ops::ne), binary("lt", ops::lt), binary("le", ops::le),
      binary("gt", ops::gt), binary("ge", ops::ge), binary("logical_and", ops::logical_and),
      binary("logical_or", ops::logical_or), binary("logical_xor", ops::logical_xor),
      unary("logical_not", ops::logical_not), unary("isnan", ops::isnan), unary("isfinite", ops::isfinite),

      unary("relu", ops::relu), unary("silu", ops::silu), unary("sigmoid", ops::sigmoid), unary("tanh", ops::tanh),
      unary("log_sigmoid", ops::log_sigmoid), unary("logsigmoid", ops::log_sigmoid),
      unary("relu6", ops::relu6), unary("selu", ops::selu), unary("mish", ops::mish),
      unary("hardsigmoid", ops::hardsigmoid), unary("hardswish", ops::hardswish),
      along_dim("softmax", ops::softmax), along_dim("log_softmax", ops::log_softmax),
      {"leaky_relu", {1}, {"negative_slope"}, [](const Call& c) { return ops::leaky_relu(c.tensor(), c["negative_slope"].real(0.01)); }},
      {"elu", {1}, {"alpha"}, [](const Call& c) { return ops::elu(c.tensor(), c["alpha"].real(1)); }},
      {"gelu", {1}, {"approximate"}, [](const Call& c) {
         return ops::gelu(c.tensor(), c.choice("approximate", {"none", "tanh"}, ops::GeluApproximation::none)); }},
      {"softplus", {1}, {"beta", "threshold"}, [](const Call& c) {
         return ops::softplus(c.tensor(), c["beta"].real(1), c["threshold"].real(20)); }},

      {"reshape", {1}, {"shape"}, [](const Call& c) { return ops::reshape(c.tensor(), c["shape"].integers()); }},
      {"flatten", {1}, {"start_dim", "end_dim"}, [](const Call& c) {
         return ops::flatten(c.tensor(), c["start_dim"].integer(0), c["end_dim"].integer(-1)); }},
      {"permute", {1}, {"dims"}, [](const Call& c) { return ops::permute(c.tensor(), c["dims"].integers()); }},
      {"transpose", {1}, {"dim0", "dim1"}, [](const Call& c) {
         return ops::transpose(c.tensor(), c["dim0"].integer(), c["dim1"].integer()); }},
      {"squeeze", {1}, {"dim"}, [](const Call& c) { return ops::squeeze(c.tensor(), c["dim"].integers_or({})); }},
      {"expand", {1}, {"size"}, [](const Call& c) { return ops::expand(c.tensor(), c["size"].integers()); }},
      {"narrow", {1}, {"dim", "start", "length"}, [](const Call& c) {
         return ops::narrow(c.tensor(), c["dim"].integer(), c["start"].integer(), c["length"].size()); }},
      {"slice", {1}, {"dim", "start", "end", "step"}, [](const Call& c) {
         return ops::slice(c.tensor(), c["dim"].integer(0), c["start"].integer(0), c["end"].integer(kMaxElements), c["step"].size(1)); }},
      {"select", {1}, {"dim", "index"}, [](const Call& c) {
         return ops::select(c.tensor(), c["dim"].integer(), c["index"].integer()); }},
      {"pad", {1}, {"pad", "mode", "value"}, [](const Call& c) {
         const auto mode = c.choice("mode", {"constant", "reflect", "replicate", "circular"}, ops::PadMode::constant);
         return ops::pad(c.tensor(), c["pad"].integers(), mode, c["value"].real(0)); }},
      {"interpolate", {1}, {"size", "scale_factor", "mode", "align_corners"}, interpolate},
      along_dim("unsqueeze", ops::unsqueeze), joining("cat", ops::cat), joining("stack", ops::stack),

      {"gather", {2}, {"dim"}, [](const Call& c) { return ops::gather(c.tensor(0), c["dim"].integer(), c.tensor(1)); }},
      {"index_select", {2}, {"dim"}, [](const Call& c) { return ops::index_select(c.tensor(0), c["dim"].integer(), c.tensor(1)); }},
      {"scatter_add", {3}, {"dim"}, [](const Call& c) {
         return ops::scatter_add(c.tensor(0), c["dim"].integer(), c.tensor(1), c.argument(2)); }},
      {"one_hot", {1}, {"num_classes"}, [](const Call& c) { return ops::one_hot(c.tensor(), c["num_classes"].size()); }},
      selecting("topk", {"k", "dim", "largest"}, [](const Call& c) {
         return ops::topk(c.tensor(), c["k"].size(), c["dim"].integer(-1), c["largest"].flag(true)); }),
      selecting("sort", {"dim", "descending"}, [](const Call& c) {
         return ops::sort(c.tensor(), c["dim"].integer(-1), c["descending"].flag(false)); }),
      along_dim("cumsum", ops::cumsum),
      {"flip", {1}, {"dims"}, [](const Call& c) { return ops::flip(c.tensor(), c["dims"].integers()); }},
      {"tril", {1}, {"diagonal"}, [](const Call& c) { return ops::tril(c.tensor(), c["diagonal"].integer(0)); }},
      {"triu", {1}, {"diagonal"}, [](const Call& c) { return ops::triu(c.tensor(), c["diagonal"].integer(0)); }},
      {"scaled_dot_product_attention", {3}, {"attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "training"}, attention},

      reduction("sum", ops::sum), reduction("mean", ops::mean), reduction("amax", ops::amax),
      reduction("amin", ops::amin), reduction("logsumexp", ops::logsumexp), reduction("argmax", ops::argmax),
      reduction("argmin", ops::argmin), spread_measure("var", ops::var), spread_measure("std", ops::std_dev),
      {"norm", {1}, {"p", "dim", "keepdim"}, [](const Call& c) { return ops::norm(c.tensor(), dims(c), c["p"].real(2)); }},

      dropout("dropout", ops::dropout), dropout("dropout2d", ops::feature_dropout),
      random("rand", &ops::Generator::rand), random_like("rand_like", &ops::Generator::rand),
      random("randn", &ops::Generator::randn), random_like("randn_like", &ops::Generator::randn),

      {"cross_entropy", {2}, {"weight", "ignore_index", "reduction", "label_smoothing"}, [](const Call& c) {
         return ops::cross_entropy(c.tensor(0), c.tensor(1), class_loss_options(c), c["label_smoothing"].real(0)); }},
      {"nll_loss", {2}, {"weight", "ignore_index", "reduction"}, [](const Call& c) {
         return ops::nll_loss(c.tensor(0), c.tensor(1), class_loss_options(c)); }},
      {"binary_cross_entropy_with_logits", {2}, {"weight", "pos_weight", "reduction"}, [](const Call& c) {
         const Value weight = c.value_at("weight");
         return ops::binary_cross_entropy_with_logits(c.tensor(), c.argument(1), weight, c.value_at("pos_weight"), loss_reduction(c)); }},
      regression_loss("mse_loss", ops::mse_loss), regression_loss("l1_loss", ops::l1_loss),

      {"constant", {0}, {"value", "dtype", "size"}, constant},
      {"grad", {2}, {"grad_outputs", "create_graph", "allow_unused"}, grad},
      unary("detach", ops::detach)};

  for (const int64_t n : {2, 1, 3}) {  // In the order in which to suggest them.
    table.push_back({fmt::format("max_pool{}d", n), {1}, {"kernel_size", "stride", "padding", "dilation", "ceil_mode"},
                     [n](const Call& c) { return ops::max_pool(c.tensor(), n, pool_options(c)); }});
    table.push_back({fmt::format("avg_pool{}d", n), {1}, {"kernel_size", "stride", "padding", "ceil_mode", "count_include_pad"},
                     [n](const Call& c) { return ops::avg_pool(c.tensor(), n, pool_options(c)); }});
    table.push_back({fmt::format("adaptive_avg_pool{}d", n), {1}, {"output_size"},
                     [n](const Call& c) { return ops::adaptive_avg_pool(c.tensor(), n, c["output_size"].integers(1)); }});
  }
  // clang-format on
  return table;
}

}  // namespace

const std::vector<Operator>& functions() {
  static const std::vector<Operator> table = make_functions();
  return table;
}

}  // namespace gradplan::frontend

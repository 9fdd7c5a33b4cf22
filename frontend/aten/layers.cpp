// The operators behind torch.nn's layers and losses.

#include <limits>

#include "frontend/aten/operators.h"
#include "frontend/ops/losses.h"
#include "frontend/ops/normalization.h"
#include "frontend/ops/pooling.h"
#include "frontend/ops/recurrent.h"

namespace gradplan::aten {
namespace {

Value linear(const Call& call) {
  const Value x = call.tensor("input");
  const Value weight = call.tensor("weight");
  const Value y = weight.rank() == 2 ? ops::linear(x, weight, {}) : ops::matmul(x, weight);
  return call.has("bias") ? ops::add(y, call.tensor("bias")) : y;
}

Value convolve(const Call& call, bool transposed, ops::ConvOptions options) {
  options.stride = call.ints("stride");
  options.dilation = call.ints("dilation");
  options.groups = call.integer("groups");
  if (transposed) options.output_padding = call.ints("output_padding");
  const Value weight = call.tensor("weight");
  return (transposed ? ops::conv_transpose : ops::conv)(call.tensor("input"), weight, call.tensor("bias"),
                                                        weight.rank() - 2, options);
}

Value attention(const Call& call) {
  ops::AttentionOptions options{.attn_mask = call.tensor("attn_mask"),
                                .is_causal = call.flag("is_causal"),
                                .scale = call.optional<double>("scale"),
                                .enable_gqa = call.flag("enable_gqa")};
  if (const double p = call.real("dropout_p"); p > 0) {
    options.dropout_p = p;
    options.dropout = [&call, p](Value weights) { return ops::dropout(call.generator(), weights, p, true); };
  }
  return ops::scaled_dot_product_attention(call.tensor("query"), call.tensor("key"), call.tensor("value"),
                                           options);
}

Lowering recurrent(ops::Cell cell) {
  return [cell](const Call& call) {
    const bool is_packed = call.has("batch_sizes");
    return ops::recurrent(call.generator(), call.tensor(is_packed ? "data" : "input"), call.get<Values>("hx"),
                          call.get<Values>("params"),
                          {.cell = cell,
                           .layers = call.integer("num_layers"),
                           .has_biases = call.flag("has_biases"),
                           .bidirectional = call.flag("bidirectional"),
                           .batch_first = call.flag("batch_first"),
                           .dropout = call.flag("train") ? call.real("dropout") : 0,
                           .batch_sizes = is_packed ? call.tensor("batch_sizes") : Value()});
  };
}

void add_products(OperatorTable& table) {
  table.add("linear", linear);
  table.add("conv1d conv2d conv3d convolution _convolution", [](const Call& call) {
    return convolve(call, call.flag("transposed"), {.padding = call.ints("padding")});
  });
  table.add("conv1d.padding conv2d.padding conv3d.padding _convolution_mode", [](const Call& call) {
    return convolve(call, false, {.same_padding = call.text("padding") == "same"});
  });
  table.add("conv_transpose1d conv_transpose2d.input conv_transpose3d.input",
            [](const Call& call) { return convolve(call, true, {.padding = call.ints("padding")}); });
  table.add("scaled_dot_product_attention", attention);
  table.add("rnn_tanh.input rnn_tanh.data", recurrent(ops::Cell::tanh));
  table.add("rnn_relu.input rnn_relu.data", recurrent(ops::Cell::relu));
  table.add("gru.input gru.data", recurrent(ops::Cell::gru));
  table.add("lstm.input lstm.data", recurrent(ops::Cell::lstm));
}

ops::PoolOptions pool_options(const Call& call) {
  return {.kernel_size = call.ints("kernel_size"),
          .stride = call.ints("stride"),
          .padding = call.ints("padding"),
          .ceil_mode = call.flag("ceil_mode"),
          .dilation = call.optional<Ints>("dilation").value_or(Ints{1}),
          .count_include_pad = call.flag("count_include_pad"),
          .divisor_override = call.optional<int64_t>("divisor_override")};
}

void add_pooling(OperatorTable& table) {
  for (const int64_t spatial : {1, 2, 3}) {
    const auto windowed = [&](const char* name, auto function) {
      table.add(fmt::format(fmt::runtime(name), spatial),
                [=](const Call& call) { return function(call.self(), spatial, pool_options(call)); });
    };
    const auto adaptive = [&](const char* name, auto function) {
      table.add(fmt::format(fmt::runtime(name), spatial),
                [=](const Call& call) { return function(call.self(), spatial, call.ints("output_size")); });
    };
    windowed("max_pool{}d", ops::max_pool);
    windowed("max_pool{}d_with_indices", ops::max_pool_with_indices);
    windowed("avg_pool{}d", ops::avg_pool);
    adaptive("adaptive_max_pool{}d", ops::adaptive_max_pool);
    adaptive(spatial == 1 ? "adaptive_avg_pool{}d" : "adaptive_avg_pool{0}d _adaptive_avg_pool{0}d",
             ops::adaptive_avg_pool);
  }
  table.bind("fractional_max_pool2d fractional_max_pool3d", ops::fractional_max_pool, "self", "kernel_size",
             "output_size", "random_samples");
  table.bind("max_unpool2d max_unpool3d", ops::max_unpool, "self", "indices", "output_size");
}

/// The overloads without `.vec` take a size and, to place the samples, perhaps a factor for each axis.
Value upsample(const Call& call, ops::InterpolateOptions options) {
  options.align_corners = call.flag("align_corners");
  if (call.has("scale_factors")) options.scale_factor = call.get<Reals>("scale_factors");
  for (const char* name : {"scales", "scales_d", "scales_h", "scales_w"}) {
    if (call.has(name)) options.scale_factor.push_back(call.real(name));
  }
  options.size = call.ints("output_size");
  if (!options.scale_factor.empty() && options.scale_factor.size() != call.result.shape.size() - 2)
    call.refuse("needs a scale for every axis or for none");
  return ops::interpolate(call.tensor(call.has("input") ? "input" : "self"), options);
}

void add_interpolation(OperatorTable& table) {
  using Mode = ops::InterpolateMode;
  const auto add = [&](const std::string& name, Mode mode, bool antialias = false) {
    table.add(fmt::format("{0} {0}.vec", name),
              [=](const Call& call) { return upsample(call, {.mode = mode, .antialias = antialias}); });
  };
  for (const int spatial : {1, 2, 3}) {
    add(fmt::format("upsample_nearest{}d", spatial), Mode::nearest);
    add(fmt::format("_upsample_nearest_exact{}d", spatial), Mode::nearest_exact);
  }
  add("upsample_linear1d", Mode::linear);
  add("upsample_bilinear2d", Mode::bilinear);
  add("upsample_trilinear3d", Mode::trilinear);
  add("upsample_bicubic2d", Mode::bicubic);
  add("_upsample_bilinear2d_aa", Mode::bilinear, true);
  add("_upsample_bicubic2d_aa", Mode::bicubic, true);
}

ops::Affine affine(const Call& call) { return {call.tensor("weight"), call.tensor("bias")}; }

ops::RunningStatistics running(const Call& call) {
  return {call.optional<Value>("running_mean").value_or(Value()),
          call.optional<Value>("running_var").value_or(Value())};
}

ops::BatchNormResult batch_norm(const Call& call) {
  return ops::batch_norm(call.tensor("input"), running(call), affine(call), call.flag("training"),
                         call.operand("momentum"), call.real("eps"));
}

Values with_statistics(const ops::BatchNormResult& result) {
  return {result.output, result.running.mean, result.running.var};
}

void add_normalization(OperatorTable& table) {
  table.add("batch_norm", [](const Call& call) { return with_statistics(batch_norm(call)); });
  table.add("instance_norm", [](const Call& call) {
    return with_statistics(ops::instance_norm(call.tensor("input"), running(call), affine(call),
                                              call.flag("use_input_stats"), call.operand("momentum"),
                                              call.real("eps")));
  });
  table.add(
      "native_batch_norm _native_batch_norm_legit.no_stats _native_batch_norm_legit_no_training "
      "_batch_norm_no_update",
      [](const Call& call) {
        if (call.flag("training") && (call.has("running_mean") || call.has("running_var")))
          call.refuse("cannot update running statistics; call batch_norm instead");
        return batch_norm(call).output;
      });
  table.add("layer_norm native_layer_norm", [](const Call& call) {
    return ops::layer_norm(call.tensor("input"), call.ints("normalized_shape"), affine(call),
                           call.real("eps"));
  });
  table.add("group_norm native_group_norm", [](const Call& call) {
    return ops::group_norm(call.tensor("input"), call.integer(call.has("group") ? "group" : "num_groups"),
                           affine(call), call.real("eps"));
  });
  table.add("rms_norm", [](const Call& call) {
    return ops::rms_norm(call.tensor("input"), call.ints("normalized_shape"), call.tensor("weight"),
                         call.optional<double>("eps"));
  });
}

ops::ClassLossOptions class_loss_options(const Call& call) {
  return {call.tensor("weight"), call.integer("ignore_index"), call.get<ops::Reduction>("reduction")};
}

Value ctc_loss(const Call& call, Value input_lengths, Value target_lengths) {
  return ops::ctc_loss(
      call.tensor("log_probs"), call.tensor("targets"), input_lengths, target_lengths,
      {call.integer("blank"), call.get<ops::Reduction>("reduction"), call.flag("zero_infinity")});
}

Value lengths(const Call& call, const char* name) {
  const auto list = call.get<ops::Arguments>(name);
  return ops::tensor(call.builder(), {DType::i64, {std::ssize(list)}}, list);
}

void add_losses(OperatorTable& table) {
  table.add("cross_entropy_loss", [](const Call& call) {
    return ops::cross_entropy(call.self(), call.tensor("target"), class_loss_options(call),
                              call.real("label_smoothing"));
  });
  table.add("nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward", [](const Call& call) {
    return ops::nll_loss(call.self(), call.tensor("target"), class_loss_options(call));
  });
  table.bind_promoting("mse_loss", ops::mse_loss, "self", "target", "reduction");
  table.bind_promoting("l1_loss", ops::l1_loss, "self", "target", "reduction");
  table.bind_promoting("smooth_l1_loss", ops::smooth_l1_loss, "self", "target", "reduction", "beta");
  table.bind_promoting("huber_loss", ops::huber_loss, "self", "target", "reduction", "delta");
  table.bind_promoting("soft_margin_loss", ops::soft_margin_loss, "self", "target", "reduction");
  table.bind_promoting("binary_cross_entropy", ops::binary_cross_entropy, "self", "target", "weight",
                       "reduction");
  table.bind_promoting("binary_cross_entropy_with_logits", ops::binary_cross_entropy_with_logits, "self",
                       "target", "weight", "pos_weight", "reduction");
  table.bind("multi_margin_loss", ops::multi_margin_loss, "self", "target", "p", "margin", "weight",
             "reduction");
  table.bind("multilabel_margin_loss multilabel_margin_loss_forward", ops::multilabel_margin_loss, "self",
             "target", "reduction");
  table.add("ctc_loss.Tensor", [](const Call& call) {
    return ctc_loss(call, call.tensor("input_lengths"), call.tensor("target_lengths"));
  });
  table.add("ctc_loss.IntList", [](const Call& call) {
    const Value input_lengths = lengths(call, "input_lengths");
    return ctc_loss(call, input_lengths, lengths(call, "target_lengths"));
  });
  table.if_empty(
      "cross_entropy_loss nll_loss nll_loss_nd nll_loss2d mse_loss l1_loss smooth_l1_loss huber_loss "
      "soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits",
      [](const Call& call) {
        const bool mean = call.get<ops::Reduction>("reduction") == ops::Reduction::mean;
        return filled_with(mean ? std::numeric_limits<double>::quiet_NaN() : 0)(call);
      });
}

}  // namespace

void add_layers(OperatorTable& table) {
  table.taking_narrow(add_products);
  add_pooling(table);
  add_interpolation(table);
  add_normalization(table);
  add_losses(table);
}

}  // namespace gradplan::aten

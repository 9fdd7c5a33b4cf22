// Views, copies, and the operators that only move elements.

#include <limits>

#include "frontend/aten/operators.h"
#include "frontend/ops/arguments.h"
#include "frontend/ops/rearranging.h"
#include "frontend/ops/views.h"

namespace gradplan::aten {
namespace {

Value slice(const Call& call) {
  return ops::slice(call.self(), call.integer("dim"), call.optional<int64_t>("start").value_or(0),
                    call.optional<int64_t>("end").value_or(std::numeric_limits<int64_t>::max()),
                    call.integer("step"));
}

Value select(const Call& call) {
  return ops::select(call.self(), call.integer("dim"), call.integer("index"));
}

Value diagonal(const Call& call) {
  return ops::diagonal(call.self(), call.integer("offset"), call.integer("dim1"), call.integer("dim2"));
}

/// Puts `src` in place of a view of `self`.
Lowering scatter_into(Value (*view_of)(const Call&)) {
  return [view_of](const Call& call) {
    const Value view = view_of(call);
    return ops::write_through(call.self(), view, call.tensor("src"));
  };
}

Lowering padding(const char* amounts, ops::PadMode mode) {
  return [=](const Call& call) { return ops::pad(call.self(), call.ints(amounts), mode, 0); };
}

Value pad(const Call& call) {
  const std::string mode = call.optional<std::string>("mode").value_or("constant");
  return ops::pad(call.self(), call.ints("pad"),
                  mode == "reflect"     ? ops::PadMode::reflect
                  : mode == "replicate" ? ops::PadMode::replicate
                  : mode == "circular"  ? ops::PadMode::circular
                                        : ops::PadMode::constant,
                  call.optional<double>("value").value_or(0));
}

ops::PatchOptions patch_options(const Call& call) {
  return {call.ints("kernel_size"), call.ints("dilation"), call.ints("padding"), call.ints("stride")};
}

void add_views(OperatorTable& table) {
  table.bind("view _unsafe_view _reshape_alias view_copy", ops::reshape, "self", "size");
  table.bind("reshape", ops::reshape, "self", "shape");
  table.bind("flatten.using_ints", ops::flatten, "self", "start_dim", "end_dim");
  table.bind("unflatten.int", ops::unflatten, "self", "dim", "sizes");
  table.bind("unsqueeze unsqueeze_copy", ops::unsqueeze, "self", "dim");
  table.add("squeeze squeeze_copy", [](const Call& call) { return ops::squeeze(call.self(), {}); });
  table.add("squeeze.dim squeeze.dims squeeze_copy.dim squeeze_copy.dims", [](const Call& call) {
    return call.ints("dim").empty() ? call.self() : ops::squeeze(call.self(), call.ints("dim"));
  });
  table.bind("expand expand_copy broadcast_to", ops::expand, "self", "size");
  table.add("expand_as",
            [](const Call& call) { return ops::expand(call.self(), call.type_of("other").shape); });
  table.add("view_as reshape_as",
            [](const Call& call) { return ops::reshape(call.self(), call.type_of("other").shape); });
  table.bind("permute permute_copy", ops::permute, "self", "dims");
  table.bind("transpose.int transpose_copy.int", ops::transpose, "self", "dim0", "dim1");
  table.add("t t_copy", [](const Call& call) { return ops::transpose(call.self(), 0, -1); });
  table.add("select.int select_copy.int", select);
  table.add("slice.Tensor slice_copy.Tensor", slice);
  table.add("diagonal diagonal_copy", diagonal);
  table.bind("narrow narrow_copy", ops::narrow, "self", "dim", "start", "length");
  table.bind("unfold unfold_copy", ops::unfold, "self", "dimension", "size", "step");
  table.bind("unbind.int unbind_copy.int", ops::unbind, "self", "dim");
  table.bind("chunk unsafe_chunk", ops::chunk, "self", "chunks", "dim");
  table.bind("split.Tensor unsafe_split.Tensor split_copy.Tensor", ops::split, "self", "split_size", "dim");
  table.bind("split.sizes", ops::split_with_sizes, "self", "split_size", "dim");
  table.bind("split_with_sizes unsafe_split_with_sizes split_with_sizes_copy", ops::split_with_sizes, "self",
             "split_sizes", "dim");
  table.add("select_scatter", scatter_into(select));
  table.add("slice_scatter", scatter_into(slice));
  table.add("diagonal_scatter", scatter_into(diagonal));
  table.if_empty("slice_scatter diagonal_scatter", unchanged);
}

// The reader converts each result to the dtype that the trace states.
void add_copies(OperatorTable& table) {
  table.add(
      "alias alias_copy clone contiguous lift_fresh lift_fresh_copy _lazy_clone _to_copy to.dtype "
      "to.dtype_layout to.device to.other type_as",
      unchanged);
  table.bind("detach detach_copy", ops::detach, "self");
  table.add("copy", [](const Call& call) { return ops::fit_to(call.tensor("src"), call.result.shape); });
}

void add_rearrangements(OperatorTable& table) {
  table.add("cat", [](const Call& call) { return ops::cat(call.nonempty("tensors"), call.integer("dim")); });
  table.bind("stack", ops::stack, "tensors", "dim");
  table.bind("repeat", ops::repeat, "self", "repeats");
  table.add("repeat_interleave.self_int", [](const Call& call) {
    const Value x = call.has("dim") ? call.self() : ops::flatten(call.self(), 0, -1);
    return ops::repeat_interleave(x, call.integer("repeats"), call.optional<int64_t>("dim").value_or(0));
  });
  table.bind("flip", ops::flip, "self", "dims");
  table.bind("roll", ops::roll, "self", "shifts", "dims");
  table.bind("tril", ops::tril, "self", "diagonal");
  table.bind("triu", ops::triu, "self", "diagonal");
  table.bind("diag_embed", ops::diag_embed, "self", "offset", "dim1", "dim2");
  table.bind("pixel_shuffle", ops::pixel_shuffle, "self", "upscale_factor");
  table.bind("pixel_unshuffle", ops::pixel_unshuffle, "self", "downscale_factor");
  table.bind("channel_shuffle native_channel_shuffle", ops::channel_shuffle, "self", "groups");
  table.add("im2col", [](const Call& call) { return ops::im2col(call.self(), patch_options(call)); });
  table.add("col2im", [](const Call& call) {
    return ops::col2im(call.self(), call.ints("output_size"), patch_options(call));
  });
  table.add("pad constant_pad_nd", pad);
  table.add("reflection_pad1d reflection_pad2d reflection_pad3d", padding("padding", ops::PadMode::reflect));
  table.add("replication_pad1d replication_pad2d replication_pad3d",
            padding("padding", ops::PadMode::replicate));
  table.add("_pad_circular", padding("pad", ops::PadMode::circular));
  table.if_empty("diag_embed", filled_with(0));
  table.if_empty("pad constant_pad_nd", [](const Call& call) {
    return filled_with(call.optional<double>("value").value_or(0))(call);
  });
}

}  // namespace

void add_shapes(OperatorTable& table) {
  add_views(table);
  add_copies(table);
  add_rearrangements(table);
}

}  // namespace gradplan::aten

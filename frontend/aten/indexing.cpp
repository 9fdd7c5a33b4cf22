// Operators that read or write by index, or sort.

#include "frontend/aten/operators.h"
#include "frontend/ops/reductions.h"
#include "frontend/ops/searching.h"

namespace gradplan::aten {
namespace {

void expect_plain_gradient(const Call& call) {
  if (call.flag("scale_grad_by_freq")) call.refuse("scale_grad_by_freq is not supported");
  if (call.flag("sparse")) call.refuse("sparse gradients are not supported; set sparse=False");
}

Value embedding(const Call& call) {
  expect_plain_gradient(call);
  return ops::embedding(call.tensor("weight"), call.tensor("indices"), call.integer("padding_idx"));
}

Value embedding_bag(const Call& call) {
  expect_plain_gradient(call);
  return ops::embedding_bag(call.tensor("weight"), call.tensor("indices"), call.tensor("offsets"),
                            {.mode = static_cast<ops::BagMode>(call.integer("mode")),
                             .per_sample_weights = call.tensor("per_sample_weights"),
                             .include_last_offset = call.flag("include_last_offset"),
                             .padding_idx = call.optional<int64_t>("padding_idx")});
}

Lowering searching(const char* sequence) {
  return [sequence](const Call& call) {
    const Value given = call.tensor(sequence);
    const Value sorted = call.has("sorter") ? ops::gather(given, -1, call.tensor("sorter")) : given;
    const bool right = call.flag("right") || call.optional<std::string>("side") == "right";
    return ops::searchsorted(sorted, call.operand("self"), right);
  };
}

Value put(const Call& call) {
  const auto flat = [&](const char* name) { return ops::flatten(call.tensor(name), 0, -1); };
  const Value x = flat("self");
  const Value index = flat("index");
  return ops::reshape(ops::index_put(x, {index}, flat("source"), call.flag("accumulate")), call.result.shape);
}

ops::ScatterReduction scatter_reduction(const Call& call) {
  const std::string name = call.text("reduce");
  if (name == "sum") return ops::ScatterReduction::sum;
  if (name == "mean") return ops::ScatterReduction::mean;
  if (name == "amax") return ops::ScatterReduction::amax;
  if (name == "amin") return ops::ScatterReduction::amin;
  call.refuse(fmt::format("the reduction '{}' is not supported", name));
}

Value scatter_accumulating(const Call& call) {
  if (call.text("reduce") != "add") call.refuse("only the reduction 'add' is supported");
  return ops::scatter_add(call.self(), call.integer("dim"), call.tensor("index"),
                          call.operand(call.has("src") ? "src" : "value"));
}

Value scatter_reduce(const Call& call) {
  return ops::scatter_reduce(call.self(), call.integer("dim"), call.tensor("index"), call.tensor("src"),
                             scatter_reduction(call), call.flag("include_self"));
}

Value grid_sample(const Call& call) {
  return ops::grid_sample(call.tensor("input"), call.tensor("grid"),
                          {.mode = static_cast<ops::GridMode>(call.integer("interpolation_mode")),
                           .padding = static_cast<ops::GridPadding>(call.integer("padding_mode")),
                           .align_corners = call.flag("align_corners")});
}

}  // namespace

void add_indexing(OperatorTable& table) {
  table.add("embedding", embedding);
  table.add("embedding_bag embedding_bag.padding_idx", embedding_bag);
  table.add("searchsorted.Tensor searchsorted.Scalar", searching("sorted_sequence"));
  table.add("bucketize.Tensor bucketize.Scalar", searching("boundaries"));
  table.if_empty(
      "embedding_bag embedding_bag.padding_idx searchsorted.Tensor searchsorted.Scalar bucketize.Tensor "
      "bucketize.Scalar",
      filled_with(0));
  table.bind("masked_scatter", ops::masked_scatter, "self", "mask", "source");
  table.add("put", put);
  table.bind("gather", ops::gather, "self", "dim", "index");
  table.bind("index_select", ops::index_select, "self", "dim", "index");
  table.bind("index.Tensor _unsafe_index.Tensor", ops::index, "self", "indices");
  table.add("take", [](const Call& call) {
    return ops::index(ops::flatten(call.self(), 0, -1), {call.tensor("index")});
  });
  table.bind("index_put _unsafe_index_put", ops::index_put, "self", "indices", "values", "accumulate");
  table.bind("scatter.src", ops::scatter, "self", "dim", "index", "src");
  table.bind("scatter.value", ops::scatter, "self", "dim", "index", "value");
  table.bind("scatter_add", ops::scatter_add, "self", "dim", "index", "src");
  table.add("scatter.reduce scatter.value_reduce", scatter_accumulating);
  table.add("scatter_reduce.two", scatter_reduce);
  table.bind("index_add", ops::index_add, "self", "dim", "index", "source", "alpha");
  table.bind("index_copy", ops::index_copy, "self", "dim", "index", "source");
  table.bind("index_fill.int_Scalar index_fill.int_Tensor", ops::index_fill, "self", "dim", "index", "value");
  table.add("grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample);
  table.bind("one_hot", ops::one_hot, "self", "num_classes");
  table.if_empty(
      "put index_put scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add "
      "scatter_reduce.two index_add index_copy index_fill.int_Scalar index_fill.int_Tensor",
      unchanged);

  table.bind("sort sort.stable", ops::sort, "self", "dim", "descending");
  table.bind("argsort argsort.stable", ops::argsort, "self", "dim", "descending");
  table.bind("topk", ops::topk, "self", "k", "dim", "largest");
  table.bind("max.dim", ops::max_dim, "self", "dim", "keepdim");
  table.bind("min.dim", ops::min_dim, "self", "dim", "keepdim");
  table.bind("kthvalue", ops::kthvalue, "self", "k", "dim", "keepdim");
  table.bind("median", ops::median, "self");
  table.bind("median.dim", ops::median_dim, "self", "dim", "keepdim");
}

}  // namespace gradplan::aten

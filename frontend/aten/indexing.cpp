// Operators that read or write by index, or sort.

#include "frontend/aten/operators.h"
#include "frontend/ops/reductions.h"

namespace gradplan::aten {
namespace {

Value embedding(const Call& call) {
  if (call.flag("scale_grad_by_freq")) call.refuse("scale_grad_by_freq is not supported");
  if (call.flag("sparse")) call.refuse("sparse gradients are not supported; set sparse=False");
  return ops::embedding(call.tensor("weight"), call.tensor("indices"), call.integer("padding_idx"));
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
  const int64_t mode = call.integer("interpolation_mode");
  if (mode > 1) call.refuse("the mode 'bicubic' is not supported");
  return ops::grid_sample(call.tensor("input"), call.tensor("grid"),
                          {.nearest = mode == 1,
                           .padding = static_cast<ops::GridPadding>(call.integer("padding_mode")),
                           .align_corners = call.flag("align_corners")});
}

}  // namespace

void add_indexing(OperatorTable& table) {
  table.add("embedding", embedding);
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
      "index_put scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add "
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

// Reductions, running totals, and the products and factorizations of matrices.

#include <limits>

#include "frontend/aten/operators.h"
#include "frontend/ops/factorizations.h"
#include "frontend/ops/products.h"
#include "frontend/ops/reductions.h"

namespace gradplan::aten {
namespace {

/// The input, in the `dtype` that the call asks to compute in.
Value input(const Call& call) {
  return call.has("dtype") ? ops::to(call.self(), call.result.dtype) : call.self();
}

Lowering reducing(Value (*function)(Value, const ops::Dims&)) {
  return [function](const Call& call) { return function(input(call), call.get<ops::Dims>("dim")); };
}

/// Unlike the other reductions, these take an empty list of dims to mean none.
Lowering testing(Value (*function)(Value, const ops::Dims&)) {
  return [function](const Call& call) {
    if (call.has("dim") && call.ints("dim").empty()) return ops::to(call.self(), DType::boolean);
    return function(call.self(), call.get<ops::Dims>("dim"));
  };
}

Lowering spread(Value (*function)(Value, const ops::Dims&, double), bool with_mean) {
  return [=](const Call& call) {
    const bool biased = call.has("unbiased") && !call.flag("unbiased");
    const auto dims = call.get<ops::Dims>("dim");
    Values results{function(call.self(), dims, call.optional<double>("correction").value_or(biased ? 0 : 1))};
    if (with_mean) results.push_back(ops::mean(call.self(), dims));
    return results;
  };
}

Lowering norm(const char* order) {
  return [order](const Call& call) {
    return ops::norm(input(call), call.get<ops::Dims>("dim"), call.optional<double>(order).value_or(2));
  };
}

/// beta * self + alpha * (left @ right)
Lowering adding_product(const char* left, const char* right, bool sum_batch = false) {
  return [=](const Call& call) {
    const ops::Argument beta = call.operand("beta");
    Value product = ops::matmul(call.tensor(left), call.tensor(right));
    if (sum_batch) product = ops::sum(product, {.dim = {0}});
    return ops::add_scaled(call.self(), beta, product, call.operand("alpha"));
  };
}

void add_totals(OperatorTable& table) {
  table.add("sum sum.dim_IntList", reducing(ops::sum));
  table.add("nansum", reducing(ops::nansum));
  table.add("mean mean.dim", reducing(ops::mean));
  table.add("prod prod.dim_int", reducing(ops::prod));
  table.add("amax max", reducing(ops::amax));
  table.add("amin min", reducing(ops::amin));
  table.add("argmax", reducing(ops::argmax));
  table.add("argmin", reducing(ops::argmin));
  table.add("count_nonzero count_nonzero.dim_IntList", reducing(ops::count_nonzero));
  table.add_promoting("logsumexp", reducing(ops::logsumexp));
  table.add("any any.dim any.dims _is_any_true", testing(ops::any));
  table.add("all all.dim all.dims _is_all_true", testing(ops::all));
  table.add("var var.dim var.correction", spread(ops::var, false));
  table.add("std std.dim std.correction", spread(ops::std_dev, false));
  table.add("var_mean var_mean.dim var_mean.correction", spread(ops::var, true));
  table.add("std_mean std_mean.dim std_mean.correction", spread(ops::std_dev, true));
  table.add("linalg_vector_norm", norm("ord"));
  table.add("norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype", norm("p"));
  table.add("cumsum", [](const Call& call) { return ops::cumsum(input(call), call.integer("dim")); });
  table.add("cumprod", [](const Call& call) { return ops::cumprod(input(call), call.integer("dim")); });
  table.bind("logcumsumexp _logcumsumexp", ops::logcumsumexp, "self", "dim");
  table.bind("cummax", ops::cummax, "self", "dim");
  table.bind("cummin", ops::cummin, "self", "dim");

  table.if_empty(
      "sum sum.dim_IntList nansum count_nonzero count_nonzero.dim_IntList any any.dim any.dims _is_any_true "
      "linalg_vector_norm",
      filled_with(0));
  table.if_empty("prod prod.dim_int all all.dim all.dims _is_all_true", filled_with(1));
  table.if_empty("mean mean.dim var var.dim var.correction std std.dim std.correction",
                 filled_with(std::numeric_limits<double>::quiet_NaN()));
  table.if_empty("logsumexp", filled_with(-std::numeric_limits<double>::infinity()));
}

void add_products(OperatorTable& table) {
  table.bind("matmul vdot", ops::matmul, "self", "other");
  table.bind("mm bmm", ops::matmul, "self", "mat2");
  table.bind("mv", ops::matmul, "self", "vec");
  table.bind("dot", ops::matmul, "self", "tensor");
  table.add("addmm", adding_product("mat1", "mat2"));
  table.add("addmv", adding_product("mat", "vec"));
  table.add("baddbmm", adding_product("batch1", "batch2"));
  table.add("addbmm", adding_product("batch1", "batch2", true));
  table.bind("einsum", ops::einsum, "equation", "tensors");
  table.bind("bilinear", ops::bilinear, "input1", "input2", "weight", "bias");
  table.bind("_cdist_forward", ops::cdist, "x1", "x2", "p");
  table.bind("_euclidean_dist", ops::euclidean_dist, "x1", "x2");
  table.bind("_pdist_forward", ops::pdist, "self", "p");
  table.if_empty("matmul vdot mm bmm mv dot einsum _cdist_forward _euclidean_dist _pdist_forward",
                 filled_with(0));
  table.if_empty("addmm addmv baddbmm addbmm", [](const Call& call) {
    const Value product = filled_with(0)(call).values[0];
    return ops::add_scaled(call.self(), call.operand("beta"), product, int64_t{1});
  });
}

void add_factorizations(OperatorTable& table) {
  table.bind("linalg_inv_ex", ops::inverse, "A");
  table.bind("linalg_det", ops::determinant, "A");
  table.bind("linalg_slogdet", ops::log_determinant, "A");
  table.bind("linalg_cholesky_ex", ops::cholesky, "self", "upper");
}

}  // namespace

void add_reductions(OperatorTable& table) {
  add_totals(table);
  add_factorizations(table);
  table.taking_narrow(add_products);
}

}  // namespace gradplan::aten

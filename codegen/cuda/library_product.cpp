#include "codegen/cuda/library_product.h"

#include "codegen/kernel/loops.h"

namespace gradplan::codegen::cuda {
namespace {

/// The loops of a product, any of which may be absent.
struct ProductLoops {
  Loop batch;
  Loop m;
  Loop n;
  Loop k;
};

int64_t stride(const Index& address, const Loop& loop) {
  return stride_along(address, loop.axis).value_or(0);
}

std::optional<ProductLoops> classify(const std::vector<Loop>& loops, const Index& a, const Index& b) {
  ProductLoops roles;
  for (const Loop& loop : loops) {
    const bool in_a = stride(a, loop) != 0;
    const bool in_b = stride(b, loop) != 0;
    Loop& role = loop.reduced ? roles.k : in_a && in_b ? roles.batch : in_a ? roles.m : roles.n;
    if (role.axis != kNone) return std::nullopt;
    role = loop;
  }
  return roles;
}

/// An absent loop has no stride of its own, so it takes one that the library accepts.
std::optional<plan::Matrix> matrix(const Index& address, const Loop& batch, const Loop& rows,
                                   const Loop& columns) {
  plan::Matrix found{address.constant, stride(address, batch), stride(address, rows),
                     stride(address, columns)};
  if (columns.axis == kNone) found.column_stride = 1;
  if (rows.axis == kNone) found.row_stride = found.column_stride == 1 ? columns.extent : 1;
  const bool by_rows = found.column_stride == 1 && found.row_stride >= columns.extent;
  const bool by_columns = found.row_stride == 1 && found.column_stride >= rows.extent;
  if ((!by_rows && !by_columns) || found.batch_stride < 0) return std::nullopt;
  return found;
}

}  // namespace

std::optional<ProductMatch> match_library_product(Program& program, const Stage& stage) {
  const Store& store = stage.stores[0];
  if (!stage.is_contraction || store.value->dtype != DType::f32) return std::nullopt;
  ir::Ints extents;
  for (const Axis& axis : stage.axes) extents.push_back(axis.extent);
  const std::vector<Loop> loops = stage_loops(program, stage, extents);
  const Index result = program.address(store.buffer, store.indices);
  for (size_t first = 0; first < 2; ++first) {
    const Expr* left = store.value->operands[first];
    const Expr* right = store.value->operands[1 - first];
    const std::optional<ProductLoops> roles = classify(loops, program.address(left), program.address(right));
    if (left->guard() != nullptr || right->guard() != nullptr || !roles) return std::nullopt;
    const auto a = matrix(program.address(left), roles->batch, roles->m, roles->k);
    const auto b = matrix(program.address(right), roles->batch, roles->k, roles->n);
    const auto c = matrix(result, roles->batch, roles->m, roles->n);
    // The library's batches of results may not interleave, and a batch of inner products is a plain
    // reduction.
    const bool separate =
        roles->batch.axis == kNone || (c && c->batch_stride >= roles->m.extent * c->row_stride);
    const bool has_matrix = roles->m.axis != kNone || roles->n.axis != kNone;
    if (!a || !b || !c || c->column_stride != 1 || !separate || !has_matrix) continue;
    return ProductMatch{{roles->batch.extent, roles->m.extent, roles->n.extent, roles->k.extent, *a, *b, *c},
                        {left->number, right->number, store.buffer}};
  }
  return std::nullopt;
}

}  // namespace gradplan::codegen::cuda

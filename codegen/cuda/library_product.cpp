#include "codegen/cuda/library_product.h"

#include <algorithm>

#include "codegen/cuda/block_product.h"
#include "codegen/kernel/loops.h"
#include "ir/ops.h"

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

/// Whether the library gains more than it costs to launch an epilogue, and to pass it the result.
bool is_worth_a_call(const Program& program, const Stage& stage, const Machine& machine) {
  const double gain = library_gain(program, stage, machine);
  const double passing =
      2 * static_cast<double>(program.buffers[stage.stores[0].buffer].bytes()) / machine.bytes_per_cycle;
  return (gain - passing) / static_cast<double>(machine.multiprocessors) >= 2 * machine.launch_time;
}

/// The operands of a tree of sums.
void collect_terms(const Expr* expr, std::vector<const Expr*>& terms) {
  if (expr->op != &ir::kAdd) {
    terms.push_back(expr);
    return;
  }
  for (const Expr* operand : expr->operands) collect_terms(operand, terms);
}

int64_t add_argument(LibraryCall& call, BufferId buffer, plan::Access access) {
  call.arguments.push_back({buffer, access});
  return std::ssize(call.arguments) - 1;
}

}  // namespace

std::optional<LibraryOffer> offer_product(Program& program, const Stage& contraction,
                                          const Machine& machine) {
  const Store& store = contraction.stores[0];
  if (store.value->dtype != DType::f32) return std::nullopt;
  ir::Ints extents;
  for (const Axis& axis : contraction.axes) extents.push_back(axis.extent);
  const std::vector<Loop> loops = stage_loops(program, contraction, extents);
  const Index result = program.address(store.buffer, store.indices);
  for (size_t first = 0; first < 2; ++first) {
    const Expr* left = factor_of(contraction, first);
    const Expr* right = factor_of(contraction, 1 - first);
    const std::optional<ProductLoops> roles = classify(loops, program.address(left), program.address(right));
    if (left->guard() != nullptr || right->guard() != nullptr || !roles) return std::nullopt;
    const auto a = matrix(program.address(left), roles->batch, roles->m, roles->k);
    const auto b = matrix(program.address(right), roles->batch, roles->k, roles->n);
    const auto c = matrix(result, roles->batch, roles->m, roles->n);
    // The library's batches of results may not interleave.
    const bool separate =
        roles->batch.axis == kNone || (c && c->batch_stride >= roles->m.extent * c->row_stride);
    if (!a || !b || !c || c->column_stride != 1 || !separate) continue;
    const bool is_convolution = contraction.as<Contraction>()->is_convolution;
    const plan::LibraryProduct product{roles->batch.extent,
                                       roles->m.extent,
                                       roles->n.extent,
                                       roles->k.extent,
                                       *a,
                                       *b,
                                       *c,
                                       machine.precision_of(left->dtype, is_convolution) == Precision::tf32};
    LibraryOffer offer{.call = {.operation = product,
                                .arguments = {{left->number}, {right->number}},
                                .is_whole = is_worth_a_call(program, contraction, machine)},
                       .gain = library_gain(program, contraction, machine)};
    if (offer.call.is_whole) offer.call.arguments.push_back({store.buffer, plan::Access::write});
    if (!offer.call.is_whole && (result.constant != 0 || !result.is_affine())) return std::nullopt;
    for (int64_t axis = 0; axis < std::ssize(contraction.axes); ++axis)
      offer.result_strides.push_back(stride_along(result, axis).value_or(0));
    return offer;
  }
  return std::nullopt;
}

// The library's ReLU and GELU are left out: they make no promise about NaN.
std::optional<Store> absorb_epilogue(Program& program, const Stage& contraction, const Stage& map,
                                     LibraryCall& call) {
  const Store& made = contraction.stores[0];
  if (map.stores.size() != 1 || map.is<Scatter, Sort, plan::Collective, plan::Copy>() ||
      map.stores[0].combine != nullptr)
    return std::nullopt;
  const Store& store = map.stores[0];
  const Buffer& result = program.buffers[store.buffer];
  const Buffer& product = program.buffers[made.buffer];
  const DType dtype = result.type.dtype;
  const bool is_factor = store.buffer == call.arguments[0].buffer || store.buffer == call.arguments[1].buffer;
  if (result.type.shape != product.type.shape || result.strides != product.strides || is_factor ||
      (dtype != DType::f32 && dtype != factor_of(contraction, 0)->dtype))
    return std::nullopt;

  Substitution onto_contraction(program.pool);
  for (int64_t axis = 0; axis < std::ssize(map.axes); ++axis) {
    const auto place = std::ranges::find(store.indices, program.pool.axis(axis, map.axes[axis].extent));
    if (place == store.indices.end()) return std::nullopt;
    onto_contraction.axes.push_back(made.indices[place - store.indices.begin()]);
  }
  if (onto_contraction(store.indices) != made.indices) return std::nullopt;
  const Expr* value = onto_contraction(store.value);
  std::vector<const Expr*> terms;
  collect_terms(is_narrow(dtype) && value->op == &ir::kConvert ? value->operands[0] : value, terms);
  if (std::erase(terms, program.load(made.buffer, made.indices)) != 1) return std::nullopt;

  LibraryCall longer = call;
  auto& operation = std::get<plan::LibraryProduct>(longer.operation);
  longer.arguments[2].buffer = store.buffer;
  const Index place = program.address(made.buffer, made.indices);
  for (const Expr* term : terms) {
    const Expr* load = term->op == &ir::kConvert ? term->operands[0] : term;
    if (load->kind != Expr::Kind::load || load->dtype != dtype || load->guard() != nullptr)
      return std::nullopt;
    const Index address = program.address(load);
    if (address == place && operation.addend == kNone) {
      const bool is_in_place = load->number == store.buffer;
      if (is_in_place) longer.arguments[2].access = plan::Access::read_write;
      operation.addend = is_in_place ? 2 : add_argument(longer, load->number, plan::Access::read);
    } else if (address == program.pool.remainder(place, operation.c.row_stride) && operation.bias == kNone &&
               address.range().high + 1 == operation.n) {
      operation.bias = add_argument(longer, load->number, plan::Access::read);
    } else {
      return std::nullopt;
    }
  }
  call = std::move(longer);
  return Store{store.buffer, made.indices, value};
}

}  // namespace gradplan::codegen::cuda

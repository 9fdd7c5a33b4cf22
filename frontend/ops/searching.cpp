#include "frontend/ops/searching.h"

#include <bit>

#include "frontend/ops/arguments.h"
#include "ir/conditions.h"
#include "ir/indexing.h"

namespace gradplan::ops {
namespace {

/// In each bag and column, the first of the largest elements of `rows`. A `bag` of -1 is none.
Value largest_of_bags(Value rows, Value bag, const Shape& shape) {
  const auto filled = [&](DType dtype, double value) {
    return ir::constant(rows.builder(), {dtype, shape}, value);
  };
  const Value fixed = ir::stop_gradient(rows);
  const Value largest = ir::scatter(
      ir::kScatterMax, filled(rows.dtype(), ir::identity_of(ir::kMaximum, rows.dtype())), bag, fixed, 0);
  const Value wins = ir::eq(fixed, ir::gather(largest, bag, 0)) | ops::isnan(fixed);
  const auto beyond = static_cast<double>(rows.shape()[0]);
  const Value candidates = ir::select(wins, ir::iota(rows.builder(), bag.type(), 0), beyond);
  return ir::gather(rows, ir::scatter(ir::kScatterMin, filled(bag.dtype(), beyond), bag, candidates, 0), 0);
}

}  // namespace

// A binary search, which settles one bit of the count in each round.
Value searchsorted(Value sorted, const Argument& values, bool right) {
  const Checker check("searchsorted", sorted);
  check(sorted.rank() > 0, "the sorted sequence needs an axis");
  const DType dtype = result_type({sorted, values});
  const Shape shape = values.tensor ? values.tensor.shape() : Shape{};
  const int64_t size = sorted.shape().back();
  const int64_t rows = sorted.type().elements() / size;
  const Value table = ir::reshape(ir::convert(ops::detach(sorted), dtype), {rows, size});
  const Value sought = ops::reshape(materialize(check.builder(), values, {dtype, shape}), {rows, -1});
  Value count = ir::constant(check.builder(), {DType::i64, sought.shape()}, 0.0);
  for (auto bit = std::bit_floor(static_cast<uint64_t>(size)); bit > 0; bit /= 2) {
    const Value next = count + static_cast<double>(bit);
    const Value probe = ir::gather(table, next - 1.0, 1);
    const Value too_far = right ? ir::gt(probe, sought) : ir::ge(probe, sought);
    count = ir::select(too_far | ir::gt(next, static_cast<double>(size)), count, next);
  }
  return ir::reshape(count, shape);
}

Value masked_scatter(Value x, Value mask, Value source) {
  const Shape shape = broadcast_shapes(Checker("masked_scatter", x), x.shape(), mask.shape());
  const Value chosen = ops::flatten(broadcast_to(mask, shape), 0, -1);
  const Value positions = ir::select(chosen, ops::cumsum(chosen, 0) - 1.0, 0.0);
  const Value taken = ops::gather(ops::flatten(source, 0, -1), 0, positions);
  return ops::where(mask, ir::reshape(taken, shape), x);
}

Value embedding_bag(Value weight, Value indices, Value offsets, const BagOptions& options) {
  const Checker check("embedding_bag", weight);
  check(indices.rank() == 1 && offsets.rank() == 1, "the indices and offsets must be vectors");
  const int64_t count = indices.shape()[0];
  ir::check(offsets, count + 1, {}, "offset");
  const Value first = ops::select(offsets, 0, 0);
  ir::require(ir::eq(first, 0.0), "the first offset of embedding_bag must be 0, but is {}", first);
  Value rows = ops::embedding(weight, indices, -1);
  if (options.per_sample_weights) rows = rows * ir::broadcast(options.per_sample_weights, rows.shape(), {0});

  const Shape shape{offsets.shape()[0] - (options.include_last_offset ? 1 : 0), weight.shape()[1]};
  Value bag = ops::searchsorted(offsets, ir::iota(check.builder(), {DType::i64, {count}}, 0), true) - 1.0;
  if (options.padding_idx) {
    const int64_t row = *options.padding_idx + (*options.padding_idx < 0 ? weight.shape()[0] : 0);
    bag = ir::select(ops::eq(indices, row), -1.0, bag);
  }
  const Value by_element = ir::broadcast(bag, rows.shape(), {0});
  if (options.mode == BagMode::max) return largest_of_bags(rows, by_element, shape);

  const Value zeros = ir::constant(check.builder(), {weight.dtype(), shape}, 0.0);
  const Value sums = ir::scatter(ir::kScatterAdd, zeros, by_element, rows, 0);
  if (options.mode == BagMode::sum) return sums;
  const Value none = ir::constant(check.builder(), {DType::i64, {shape[0]}}, 0.0);
  const Value sizes = ir::scatter(ir::kScatterAdd, none, bag, ir::full_like(bag, 1), 0);
  return sums / ir::broadcast(ir::convert(ir::maximum(sizes, 1.0), weight.dtype()), shape, {0});
}

}  // namespace gradplan::ops

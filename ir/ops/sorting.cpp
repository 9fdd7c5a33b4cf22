// Ops whose result at one position depends on a whole line of their operand.

#include <cmath>

#include "ir/indexing.h"
#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

// How many shifted copies each step of accumulate() combines.
constexpr int64_t kRadix = 4;
// A longer line is accumulated in blocks, so that the number of passes over it stops growing.
constexpr int64_t kMaxWholeLine = 256;
constexpr int64_t kBlock = 16;

Types infer_argsort(const Op& op) {
  TensorType type{DType::i64, op.operands[0].shape()};
  int64_t& size = type.shape[expect_axis(op, type.rank())];
  const int64_t count = expect_size(op, "count", 1);
  expect(count <= size, op, "cannot take {} elements of {}", count, size);
  expect_flag(op, "descending");
  size = count;
  return {type};
}

Tensor evaluate_argsort(const Op& op, Tensors in) {
  const Tensor& x = *in[0];
  const int64_t axis = op.attributes.integer("axis");
  const bool descending = op.attributes.integer("descending") != 0;
  const auto less = [&](Scalar a, Scalar b) {
    if (!is_float(x.type.dtype)) return a.integer < b.integer;
    return a.real < b.real || (std::isnan(b.real) && !std::isnan(a.real));
  };
  Tensor result(op.type());
  Shape lines = x.type.shape;
  lines[axis] = 1;
  for_each_index(lines, [&](Ints at) {
    const auto element = [&](int64_t position) {
      at[axis] = position;
      return x.at(at);
    };
    Ints order = axis_range(0, x.type.shape[axis]);
    std::ranges::stable_sort(
        order, [&](Scalar a, Scalar b) { return descending ? less(b, a) : less(a, b); }, element);
    for (at[axis] = 0; at[axis] < result.type.shape[axis]; ++at[axis])
      result.at(at).integer = order[at[axis]];
  });
  return result;
}

/// `x` moved `distance` positions along `axis`, with `fill` coming in behind.
Value shifted(Value x, int64_t axis, int64_t distance, bool backwards, double fill) {
  const int64_t size = x.shape()[axis];
  const Ints none(x.rank(), 0);
  Ints gap = none;
  gap[axis] = distance;
  return backwards ? pad(slice_axis(x, axis, distance, size), none, gap, none, fill)
                   : pad(slice_axis(x, axis, 0, size - distance), gap, none, none, fill);
}

/// Accumulates within each block, and then brings in what the blocks before it come to.
Value accumulate_blocks(Value x, int64_t axis, const std::function<Value(Value, Value)>& combine,
                        double identity, bool reverse) {
  const int64_t size = x.shape()[axis];
  const Ints none(x.rank(), 0);
  Ints high = none;
  high[axis] = round_up(size, kBlock) - size;
  const Value padded = pad(x, none, high, none, identity);
  Shape by_block = x.shape();
  by_block[axis] = ceil_div(size, kBlock);
  Shape shape = by_block;
  shape.insert(shape.begin() + axis + 1, kBlock);
  const Value within = accumulate(reshape(padded, shape), axis + 1, combine, identity, reverse);
  const int64_t last = reverse ? 0 : kBlock - 1;
  const Value totals = reshape(slice_axis(within, axis + 1, last, last + 1), by_block);
  const Value before =
      shifted(accumulate(totals, axis, combine, identity, reverse), axis, 1, reverse, identity);
  return slice_axis(reshape(combine(within, spread(before, shape, {axis + 1})), padded.shape()), axis, 0,
                    size);
}

Values cumsum_body(const Op& op, const Values& operands) {
  return {accumulate(operands[0], op.attributes.integer("axis"), std::plus<>(), 0,
                     op.attributes.integer("reverse") != 0)};
}

}  // namespace

const OpDef kArgsort{.name = "argsort",
                     .kind = OpKind::reduction,
                     .attributes = {{"axis", AttributeKind::integer},
                                    {"count", AttributeKind::integer},
                                    {"descending", AttributeKind::integer}},
                     .infer = infer_argsort,
                     .evaluate = evaluate_argsort,
                     .axes = mixes_its_axis,
                     .cost = operations(1)};

const OpDef kCumsum{.name = "cumsum",
                    .kind = OpKind::composite,
                    .attributes = {{"axis", AttributeKind::integer}, {"reverse", AttributeKind::integer}},
                    .infer =
                        [](const Op& op) {
                          expect(op.operands[0].dtype() != DType::boolean, op, "does not take bool");
                          expect_axis(op, op.operands[0].rank());
                          expect_flag(op, "reverse");
                          return Types{op.operands[0].type()};
                        },
                    .body = cumsum_body,
                    .jvp = linear_jvp,
                    .transpose =
                        [](const Op& op, size_t, Value cotangent) {
                          return cumsum(cotangent, op.attributes.integer("axis"),
                                        op.attributes.integer("reverse") == 0);
                        }};

Value argsort(Value x, int64_t axis, int64_t count, bool descending) {
  return apply(kArgsort, {x},
               {{"axis", axis}, {"count", count}, {"descending", int64_t{descending ? 1 : 0}}});
}

// Each step multiplies the span that every element covers. All positions are independent within a step, and
// the results are trees, so their rounding errors grow with the logarithm of the size.
Value accumulate(Value x, int64_t axis, const std::function<Value(Value, Value)>& combine, double identity,
                 bool reverse) {
  const int64_t size = x.shape()[axis];
  if (size > kMaxWholeLine) return accumulate_blocks(x, axis, combine, identity, reverse);
  for (int64_t span = 1; span < size; span *= kRadix) {
    const Value before = x;
    for (int64_t distance = span; distance < std::min(size, span * kRadix); distance += span)
      x = combine(x, shifted(before, axis, distance, reverse, identity));
  }
  return x;
}

Value cumsum(Value x, int64_t axis, bool reverse) {
  return apply(kCumsum, {x}, {{"axis", axis}, {"reverse", int64_t{reverse ? 1 : 0}}});
}

}  // namespace gradplan::ir

#include "frontend/ops/arguments.h"
#include "frontend/ops/indexing.h"
#include "ir/indexing.h"

namespace gradplan::ops {
namespace {

/// The first `count` elements in order, or all of them.
Selection first_in_order(const Checker& check, Value x, int64_t dim, std::optional<int64_t> count,
                         bool descending) {
  const int64_t axis = check.axis(dim, x.rank());
  const Value line = with_an_axis(x);
  const int64_t size = line.shape()[axis];
  const int64_t k = count.value_or(size);
  check(k >= 1 && k <= size, "k must be from 1 to {}, but is {}", size, k);
  const Value indices = ir::argsort(line, axis, k, descending);
  if (x.rank() == 0) return {x, ir::reshape(indices, {})};
  return {ir::gather(x, indices, axis), indices};
}

Selection at_position(const Checker& check, Value x, int64_t dim, bool keepdim,
                      Value (*find)(Value, const Dims&)) {
  const int64_t axis = check.axis(dim, x.rank());
  const Value indices = find(x, {{axis}, true});
  if (x.rank() == 0) return {x, indices};
  const Value values = ir::gather(x, indices, axis);
  if (keepdim) return {values, indices};
  return {ops::squeeze(values, {axis}), ops::squeeze(indices, {axis})};
}

}  // namespace

Selection sort(Value x, int64_t dim, bool descending) {
  return first_in_order(Checker("sort", x), x, dim, std::nullopt, descending);
}

Value argsort(Value x, int64_t dim, bool descending) {
  return first_in_order(Checker("argsort", x), x, dim, std::nullopt, descending).indices;
}

Selection topk(Value x, int64_t k, int64_t dim, bool largest) {
  return first_in_order(Checker("topk", x), x, dim, k, largest);
}

Selection max_dim(Value x, int64_t dim, bool keepdim) {
  return at_position(Checker("max", x), x, dim, keepdim, ops::argmax);
}

Selection min_dim(Value x, int64_t dim, bool keepdim) {
  return at_position(Checker("min", x), x, dim, keepdim, ops::argmin);
}

}  // namespace gradplan::ops

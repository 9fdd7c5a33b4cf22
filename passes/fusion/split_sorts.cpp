#include "passes/fusion/split_sorts.h"

#include <algorithm>
#include <limits>

#include "ir/indexing.h"
#include "ir/regions.h"

namespace gradplan::passes {
namespace {

using namespace ir;

// A part with fewer terms than this for each result would hand most of its work on.
constexpr int64_t kMinTermsPerResult = 32;

struct Order {
  int64_t axis;
  int64_t count;
  bool descending;
};

/// Whether `a` comes strictly before `b` in an ascending sort.
Value is_less(Value a, Value b) {
  const Value less = lt(a, b);
  if (!is_float(a.dtype())) return less;
  const Value is_number = eq(a, a);
  return less | (is_number & ne(b, b));
}

/// A key that no other follows.
double last_key(DType dtype, bool descending) {
  if (dtype == DType::boolean) return descending ? 0 : 1;
  if (is_float(dtype) && !descending) return std::numeric_limits<double>::quiet_NaN();
  return identity_of(descending ? kMaximum : kMinimum, dtype);
}

/// Equal candidates are listed in the order of their positions, so the second sort is stable too.
Value best_of_parts(Value x, const Order& order, int64_t parts) {
  const int64_t axis = order.axis;
  const int64_t length = ceil_div(x.shape()[axis], parts);
  const Ints none(x.rank(), 0);
  Ints high = none;
  high[axis] = parts * length - x.shape()[axis];
  x = pad(x, none, high, none, last_key(x.dtype(), order.descending));
  Shape shape = x.shape();
  shape[axis] = length;
  shape.insert(shape.begin() + axis, parts);
  const Value within = argsort(reshape(x, shape), axis + 1, order.count, order.descending);
  shape = x.shape();
  shape[axis] = parts * order.count;
  const Value candidates =
      reshape(within + iota(x.builder(), within.type(), axis) * static_cast<double>(length), shape);
  return gather(candidates, argsort(gather(x, candidates, axis), axis, order.count, order.descending), axis);
}

/// For each step of a bitonic network, the bits in which the places that it compares differ. Each merge
/// starts by mirroring, so every step puts the earlier element at the lower place, and the size may be any.
Value network_steps(Builder& builder, int64_t size) {
  Tensor masks;
  for (int64_t run = 1; run < size; run *= 2) {
    masks.elements.push_back({.integer = 2 * run - 1});
    for (int64_t distance = run / 2; distance > 0; distance /= 2)
      masks.elements.push_back({.integer = distance});
  }
  masks.type = {position_type(size), {std::ssize(masks.elements)}};
  return tensor(builder, masks);
}

Value sorting_network(Value x, const Order& order) {
  Builder& builder = x.builder();
  const int64_t size = x.shape()[order.axis];
  const Value masks = network_steps(builder, size);
  const auto places = [&] { return iota(builder, {masks.dtype(), x.shape()}, order.axis); };
  const auto step = [&](const Values& in) {
    const Value place = places();
    const Value partner = place ^ broadcast(in[2], x.shape(), {});
    const Values other{gather(in[0], partner, order.axis), gather(in[1], partner, order.axis)};
    const Values less{is_less(other[0], in[0]), is_less(in[0], other[0])};
    const Value not_after = ~less[order.descending ? 0 : 1];
    const Value precedes = less[order.descending ? 1 : 0] | (not_after & lt(other[1], in[1]));
    const Value misplaced = eq(precedes, lt(place, partner));
    const Value swaps = misplaced & lt(partner, static_cast<double>(size));
    return Values{select(swaps, other[0], in[0]), select(swaps, other[1], in[1])};
  };
  const Value positions = scan(builder, masks.shape()[0], {x, places()}, {masks}, step)[1];
  return convert(slice_axis(positions, order.axis, 0, order.count), DType::i64);
}

}  // namespace

Value sort_in_parallel(const Op& sort, Value x, const TargetTraits& traits) {
  const Order order{sort.attributes.integer("axis"), sort.attributes.integer("count"),
                    sort.attributes.integer("descending") != 0};
  if (order.count > traits.max_serial_sort) return sorting_network(x, order);
  const int64_t size = x.shape()[order.axis];
  const int64_t parts = std::min({ceil_div(traits.min_tiles, x.type().elements() / size),
                                  size / (kMinTermsPerResult * order.count), size / traits.small_work});
  // The parts are padded.
  const bool has_room = x.type().elements() <= kMaxElements / 2;
  return parts > 1 && has_room ? best_of_parts(x, order, parts)
                               : argsort(x, order.axis, order.count, order.descending);
}

}  // namespace gradplan::passes

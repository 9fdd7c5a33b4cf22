#include "frontend/ops/indexing.h"

#include "frontend/ops/arguments.h"
#include "ir/indexing.h"
#include "ir/regions.h"

namespace gradplan::ops {
namespace {

void expect_integers(const Checker& check, Value index) {
  check(is_integer(index.dtype()), "the indices must be integers, but are {}", to_string(index.type()));
}

/// `index`, which fails the call unless it is below `size`.
Value checked(const Checker& check, Value index, int64_t size) {
  expect_integers(check, index);
  ir::check(index, size, {}, "index");
  return index;
}

Value flat(Value x) { return ir::reshape(x, {x.type().elements()}); }

/// `shape` with `count` axes from `first` on replaced by `middle`.
Shape splice(Shape shape, int64_t first, int64_t count, const Shape& middle) {
  shape.insert(shape.erase(shape.begin() + first, shape.begin() + first + count), middle.begin(),
               middle.end());
  return shape;
}

/// The IR's index for taking whole slices of `x` at the positions in `index`.
Value for_slices(Value x, int64_t axis, Value index) {
  return ir::broadcast(flat(index), splice(x.shape(), axis, 1, {index.type().elements()}), {axis});
}

/// The slices of `x` at `index`, whose axes replace `axis`.
Value take_slices(Value x, int64_t axis, Value index) {
  return ir::reshape(ir::gather(x, for_slices(x, axis, index), axis),
                     splice(x.shape(), axis, 1, index.shape()));
}

/// The corner of `x` that has this shape.
Value corner(Value x, const Shape& shape) {
  return ir::slice(x, Ints(x.rank(), 0), shape, Ints(x.rank(), 1));
}

/// Checks an index with an entry for each element, and gives the shape of the part of `x` that it reaches.
Shape reach_of(const Checker& check, Value x, int64_t axis, Value index) {
  bool fits = index.rank() == x.rank();
  for (int64_t i = 0; fits && i < x.rank(); ++i) fits = i == axis || index.shape()[i] <= x.shape()[i];
  check(fits, "the index {} must have the rank of the input {}, and be no larger apart from dim {}",
        to_string(index.shape()), to_string(x.shape()), axis);
  return splice(index.shape(), axis, 1, {x.shape()[axis]});
}

/// The operands of an IR scatter into `x`, which has at least one axis.
struct Writes {
  Value x;
  int64_t axis;
  Value index;
  Value updates;

  Value apply(const ir::OpDef& kind) const { return apply(kind, x, updates); }
  Value apply(const ir::OpDef& kind, Value start, Value values) const {
    if (start.dtype() != DType::boolean || &kind == &ir::kScatterSet)
      return ir::scatter(kind, start, index, values, axis);
    const Value wide = ir::convert(start, DType::u8);
    const ir::OpDef& logic = &kind == &ir::kScatterAdd ? ir::kScatterMax : kind;
    return ir::convert(apply(logic, wide, ir::convert(values, DType::u8)), DType::boolean);
  }

  /// As in PyTorch, an update that a later one overwrites gets that element's gradient too.
  Value replace() const {
    const Value written = apply(ir::kScatterSet);
    if (!is_float(x.dtype())) return written;
    const Value cleared = apply(ir::kScatterSet, x, ir::full_like(updates, 0));
    return ir::with_gradient_of(written, apply(ir::kScatterAdd, cleared, updates));
  }
};

void expect_dtype_of(const Checker& check, Value x, Value source) {
  check(source.dtype() == x.dtype(), "the source {} must have the dtype of the input {}",
        to_string(source.type()), to_string(x.type()));
}

Writes element_writes(const Checker& check, Value x, int64_t dim, Value index, const Argument& source) {
  const int64_t axis = check.axis(dim, x.rank());
  x = with_an_axis(x);
  index = with_an_axis(checked(check, index, x.shape()[axis]));
  const Shape reach = reach_of(check, x, axis, index);
  Value updates;
  if (source.tensor && source.tensor.rank() > 0) {
    expect_dtype_of(check, x, source.tensor);
    check(std::ranges::equal(index.shape(), source.tensor.shape(), std::less_equal<>()),
          "the index {} must fit in the source {}", to_string(index.shape()),
          to_string(source.tensor.shape()));
    updates = corner(source.tensor, index.shape());
  } else {
    updates = materialize(check.builder(), source, {x.dtype(), index.shape()});
  }
  if (reach == x.shape()) return {x, axis, index, updates};
  // The lines that the index does not reach get updates that are dropped.
  const Ints none(x.rank(), 0);
  Ints missing;
  for (int64_t i = 0; i < x.rank(); ++i) missing.push_back(x.shape()[i] - reach[i]);
  index = ir::pad(ir::convert(index, DType::i64), none, missing, none, -1);
  return {x, axis, index, ir::pad(updates, none, missing, none)};
}

/// The updates are left to the caller if `source` is None.
Writes slice_writes(const Checker& check, Value x, int64_t dim, Value index, Value source) {
  const int64_t axis = check.axis(dim, x.rank());
  check(index.rank() <= 1, "the index must be a vector, but is {}", to_string(index.type()));
  x = with_an_axis(x);
  index = for_slices(x, axis, checked(check, index, x.shape()[axis]));
  if (!source) return {x, axis, index, {}};
  source = with_an_axis(source);
  check.companion("source", source, x, index.shape());
  return {x, axis, index, source};
}

/// Advanced indexing as the slices of one axis: the indexed axes are brought together and merged.
struct Lookup {
  Ints order;  ///< Of the input's axes in `table`.
  Value table;
  int64_t axis = 0;
  Value positions;
};

Lookup look_up(const Checker& check, Value x, const Values& indices) {
  check(std::ssize(indices) <= x.rank(), "{} indices are too many for {}", indices.size(),
        to_string(x.shape()));
  Ints indexed;
  Value positions;
  for (int64_t axis = 0; axis < std::ssize(indices); ++axis) {
    if (!indices[axis]) continue;
    check(indices[axis].dtype() != DType::boolean,
          "how much a mask selects depends on the data; use torch.where, or multiply by the mask");
    expect_integers(check, indices[axis]);
    const int64_t size = x.shape()[axis];
    const auto length = static_cast<double>(size);
    const Value given = ir::convert(indices[axis], DType::i64);
    // A bad index stays as it is, for the message.
    const Value negative = ir::lt(given, 0.0);
    const Value from_end = negative & ir::ge(given, -length);
    const Value index = checked(check, ir::select(from_end, given + length, given), size);
    if (positions) {
      const Values both = unify(check, {positions * length, index}, DType::i64);
      positions = both[0] + both[1];
    } else {
      positions = index;
    }
    indexed.push_back(axis);
  }
  check(!indexed.empty(), "needs at least one index");
  // As in NumPy, the index's axes come first unless the indexed axes are neighbours.
  const int64_t count = std::ssize(indexed);
  const int64_t axis = indexed.back() - indexed.front() + 1 == count ? indexed.front() : 0;
  const Ints order = splice(ir::other_axes(x.rank(), indexed), axis, 0, indexed);
  const Shape merged =
      splice(ir::pick(x.shape(), order), axis, count, {element_count(ir::pick(x.shape(), indexed))});
  return {order, ir::reshape(ir::transpose(x, order), merged), axis, positions};
}

/// `values` with the given shape, as an assignment broadcasts it.
Value assigned(const Checker& check, Value values, const Shape& shape) {
  while (values.rank() > std::ssize(shape) && values.shape()[0] == 1) values = ops::squeeze(values, {0});
  check(broadcast_shapes(check, shape, values.shape()) == shape, "the values {} do not broadcast to {}",
        to_string(values.shape()), to_string(shape));
  return broadcast_to(values, shape);
}

Value put_masked(const Checker& check, Value x, int64_t axis, Value mask, Value values, bool accumulate) {
  const Ints axes = ir::axis_range(axis, axis + mask.rank());
  check(axis + mask.rank() <= x.rank() && ir::pick(x.shape(), axes) == mask.shape(),
        "the mask {} does not match {} from dim {} on", to_string(mask.shape()), to_string(x.shape()), axis);
  const int64_t from_end = x.rank() - axis - mask.rank() + 1;
  check(values.rank() < from_end || values.shape()[values.rank() - from_end] == 1,
        "the values {} vary along what the mask selects, whose size depends on the data; use torch.where",
        to_string(values.shape()));
  values = assigned(check, values, splice(x.shape(), axis, mask.rank(), {1}));
  values = ir::spread(ops::squeeze(values, {axis}), x.shape(), axes);
  return ir::select(ir::broadcast(mask, x.shape(), axes), accumulate ? ops::add(x, values) : values, x);
}

}  // namespace

Value embedding(Value weight, Value indices, int64_t padding_idx) {
  const Checker check("embedding", weight);
  check(weight.rank() == 2, "the weight must be a matrix, but is {}", to_string(weight.type()));
  const Value rows = take_slices(weight, 0, checked(check, indices, weight.shape()[0]));
  if (padding_idx < 0) return rows;
  const Value is_padding = ops::eq(indices, padding_idx);
  return ir::select(ir::spread(is_padding, rows.shape(), {indices.rank()}), ir::stop_gradient(rows), rows);
}

Value gather(Value x, int64_t dim, Value index) {
  const Checker check("gather", x);
  const int64_t axis = check.axis(dim, x.rank());
  x = with_an_axis(x);
  const Value positions = with_an_axis(checked(check, index, x.shape()[axis]));
  return ir::reshape(ir::gather(corner(x, reach_of(check, x, axis, positions)), positions, axis),
                     index.shape());
}

Value index_select(Value x, int64_t dim, Value index) {
  const Writes slices = slice_writes(Checker("index_select", x), x, dim, index, {});
  const Value taken = ir::gather(slices.x, slices.index, slices.axis);
  return x.rank() == 0 ? ops::reshape(taken, {}) : taken;
}

Value index(Value x, const Values& indices) {
  const Lookup lookup = look_up(Checker("index", x), x, indices);
  return take_slices(lookup.table, lookup.axis, lookup.positions);
}

Value index_put(Value x, const Values& indices, Value values, bool accumulate) {
  const Checker check("index_put", x);
  values = ir::convert(values, x.dtype());
  const auto is_given = [](Value index) { return static_cast<bool>(index); };
  const auto first = std::ranges::find_if(indices, is_given);
  if (std::ranges::count_if(indices, is_given) == 1 && first->dtype() == DType::boolean)
    return put_masked(check, x, first - indices.begin(), *first, values, accumulate);

  const auto [order, table, axis, positions] = look_up(check, x, indices);
  const Value index = for_slices(table, axis, positions);
  values =
      ir::reshape(assigned(check, values, splice(table.shape(), axis, 1, positions.shape())), index.shape());
  const Writes writes{table, axis, index, values};
  const Value written = accumulate ? writes.apply(ir::kScatterAdd) : writes.replace();
  return ir::transpose(ir::reshape(written, ir::pick(x.shape(), order)), ir::inverse_permutation(order));
}

Value scatter(Value x, int64_t dim, Value index, const Argument& source) {
  return ir::reshape(element_writes(Checker("scatter", x), x, dim, index, source).replace(), x.shape());
}

Value scatter_add(Value x, int64_t dim, Value index, const Argument& source) {
  return ir::reshape(element_writes(Checker("scatter_add", x), x, dim, index, source).apply(ir::kScatterAdd),
                     x.shape());
}

Value scatter_reduce(Value x, int64_t dim, Value index, Value source, ScatterReduction reduction,
                     bool include_self) {
  const Checker check("scatter_reduce", x);
  check(x.dtype() != DType::boolean || reduction != ScatterReduction::mean, "booleans have no mean");
  const Writes writes = element_writes(check, x, dim, index, source);
  const bool largest = reduction == ScatterReduction::amax;
  const bool sums = !largest && reduction != ScatterReduction::amin;
  const ir::OpDef& combine = sums ? ir::kAdd : largest ? ir::kMaximum : ir::kMinimum;
  Value start = writes.x;
  if (!include_self) {
    const double identity = ir::identity_of(combine, x.dtype() == DType::boolean ? DType::u8 : x.dtype());
    start = writes.apply(ir::kScatterSet, start, ir::full_like(writes.updates, identity));
  }
  Value result = writes.apply(sums      ? ir::kScatterAdd
                              : largest ? ir::kScatterMax
                                        : ir::kScatterMin,
                              start, writes.updates);
  if (reduction == ScatterReduction::mean) {
    const Value own = ir::constant(check.builder(), {DType::i64, start.shape()}, include_self ? 1.0 : 0.0);
    const Value ones = ir::constant(check.builder(), {DType::i64, writes.index.shape()}, 1.0);
    const Value count = ir::convert(ir::maximum(writes.apply(ir::kScatterAdd, own, ones), 1.0), x.dtype());
    result = is_float(x.dtype()) ? result / count : ir::floor_div(result, count);
  }
  return ir::reshape(result, x.shape());
}

Value index_add(Value x, int64_t dim, Value index, Value source, const Argument& alpha) {
  Writes writes = slice_writes(Checker("index_add", x), x, dim, index, source);
  if (alpha.tensor || alpha.real != 1)
    writes.updates = ops::mul(writes.updates, materialize(x.builder(), alpha, {x.dtype(), {}}));
  return ir::reshape(writes.apply(ir::kScatterAdd), x.shape());
}

Value index_copy(Value x, int64_t dim, Value index, Value source) {
  return ir::reshape(slice_writes(Checker("index_copy", x), x, dim, index, source).replace(), x.shape());
}

Value index_fill(Value x, int64_t dim, Value index, const Argument& value) {
  const Checker check("index_fill", x);
  check(!value.tensor || value.tensor.rank() == 0, "the value must be a scalar");
  const int64_t axis = check.axis(dim, x.rank());
  const Value lines = with_an_axis(x);
  expect_integers(check, index);
  // Unlike its siblings, it counts negative indices from the end, and a repeated one once in the gradient.
  const auto flags = [&](const Shape& shape, double flag) {
    return ir::constant(check.builder(), {DType::boolean, shape}, flag);
  };
  const Value is_filled = index_put(flags({lines.shape()[axis]}, 0), {index}, flags({}, 1), false);
  const Value fill = materialize(check.builder(), value, lines.type());
  return ir::reshape(ir::select(ir::broadcast(is_filled, lines.shape(), {axis}), fill, lines), x.shape());
}

Value one_hot(Value labels, int64_t num_classes) {
  const Checker check("one_hot", labels);
  check(num_classes > 0, "needs 'num_classes', or else its shape would depend on the data");
  expect_integers(check, labels);
  ir::check(labels, num_classes, {}, "label");
  const Shape shape = splice(labels.shape(), labels.rank(), 0, {num_classes});
  const Value classes = ir::iota(check.builder(), {DType::i64, shape}, labels.rank());
  return ir::convert(ir::eq(classes, ir::spread(ir::convert(labels, DType::i64), shape, {labels.rank()})),
                     DType::i64);
}

}  // namespace gradplan::ops

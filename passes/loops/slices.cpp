#include "passes/loops/slices.h"

#include "ir/axes.h"
#include "ir/indexing.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// Does all of `slice` but its part on `axis`.
Value slice_other_axes(Value x, const Op& slice, int64_t axis) {
  Ints start = slice.attributes.ints("start");
  Ints stop = slice.attributes.ints("stop");
  Ints step = slice.attributes.ints("step");
  start[axis] = 0;
  stop[axis] = x.shape()[axis];
  step[axis] = 1;
  return ir::slice(x, start, stop, step);
}

Value take(Value x, Value positions, int64_t axis) {
  Shape shape = x.shape();
  shape[axis] = positions.shape()[0];
  return gather(x, broadcast(positions, shape, {axis}), axis);
}

Value move_axis(Value x, int64_t from, int64_t to) {
  Ints order = other_axes(x.rank(), {from});
  order.insert(order.begin() + to, from);
  return transpose(x, order);
}

}  // namespace

const Op* slice_behind(Value value) {
  while (value.is(kReshape)) value = value.op().operands[0];
  return value.is(kSlice) ? &value.op() : nullptr;
}

bool start_apart(const Op& first, const Op& other, std::optional<int64_t>& axis) {
  if (first.type() != other.type() || first.attributes.ints("step") != other.attributes.ints("step"))
    return false;
  for (int64_t i = 0; i < first.type().rank(); ++i) {
    if (first.attributes.ints("start")[i] == other.attributes.ints("start")[i]) continue;
    if (axis.value_or(i) != i) return false;
    axis = i;
  }
  return true;
}

Value stack_slices(Value x, std::span<const Op* const> slices, int64_t axis) {
  Shape shape = slices[0]->type().shape;
  Tensor positions({DType::i64, {std::ssize(slices) * shape[axis]}});
  const int64_t first = slices[0]->attributes.ints("start")[axis];
  bool in_order = true;
  for (int64_t i = 0; i < std::ssize(positions.elements); ++i) {
    const Attributes& given = slices[i / shape[axis]]->attributes;
    positions.elements[i].integer = given.ints("start")[axis] + i % shape[axis] * given.ints("step")[axis];
    in_order &= positions.elements[i].integer == first + i;
  }
  x = slice_other_axes(x, *slices[0], axis);
  x = in_order ? slice_axis(x, axis, first, first + positions.type.elements())
               : take(x, tensor(x.builder(), positions), axis);
  shape.insert(shape.begin() + axis, std::ssize(slices));
  return move_axis(reshape(x, shape), axis, 0);
}

Value slice_from(Value x, const Op& slice, int64_t axis, Value start) {
  const Value steps = iota(x.builder(), {DType::i64, {slice.type().shape[axis]}}, 0) *
                      static_cast<double>(slice.attributes.ints("step")[axis]);
  const Value positions = broadcast(start, steps.shape(), {}) + steps;
  return take(slice_other_axes(x, slice, axis), positions, axis);
}

Value concat_runs(const Values& parts, int64_t axis, size_t shortest) {
  Values joined;
  for (size_t begin = 0; begin < parts.size();) {
    std::vector<const Op*> run;
    std::optional<int64_t> apart;
    for (const Value part : std::span(parts).subspan(begin)) {
      const Op* slice = slice_behind(part);
      if (slice == nullptr || part.type() != parts[begin].type()) break;
      if (!run.empty() && (slice->operands != run[0]->operands || !start_apart(*run[0], *slice, apart)))
        break;
      run.push_back(slice);
    }
    if (run.size() < shortest || !apart) {
      joined.push_back(parts[begin++]);
      continue;
    }
    Shape shape = parts[begin].shape();
    shape.insert(shape.begin(), std::ssize(run));
    const Value rows = reshape(stack_slices(run[0]->operands[0], run, *apart), shape);
    shape = parts[begin].shape();
    shape[axis] *= std::ssize(run);
    joined.push_back(reshape(move_axis(rows, 0, axis), shape));
    begin += run.size();
  }
  return concat(joined, axis);
}

}  // namespace gradplan::passes

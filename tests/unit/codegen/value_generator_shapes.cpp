// The rules whose operands have other shapes than their results.

#include "ir/axes.h"
#include "tests/unit/codegen/value_generator.h"

namespace gradplan::test {

using namespace ir;

Value ValueGenerator::broadcast(const TensorType& type, int64_t depth) {
  const Ints axes = some_axes(type.rank(), 0.6);
  return ir::broadcast(make({type.dtype, pick(type.shape, axes)}, depth), type.shape, axes);
}

Value ValueGenerator::reshape(const TensorType& type, int64_t depth) {
  // Handing the prime factors out mostly in order gives splits and merges, and also shapes that share no cut.
  Shape shape(between(type.elements() > 1 ? 1 : 0, 5), 1);
  int64_t axis = 0;
  for (int64_t size : type.shape) {
    for (int64_t factor = 2; size > 1; factor = factor < 1000 ? factor + 1 : size) {
      for (; size % factor == 0; size /= factor) {
        shape[axis] *= factor;
        if (chance(0.5)) axis = (axis + 1) % std::ssize(shape);
      }
    }
  }
  return ir::reshape(make({type.dtype, shape}, depth), type.shape);
}

Value ValueGenerator::transpose(const TensorType& type, int64_t depth) {
  const Ints axes = permutation(type.rank());
  return ir::transpose(make({type.dtype, pick(type.shape, inverse_permutation(axes))}, depth), axes);
}

Value ValueGenerator::slice(const TensorType& type, int64_t depth) {
  Shape shape = type.shape;
  Ints start(type.rank(), 0);
  Ints stop = type.shape;
  Ints step(type.rank(), 1);
  for (const int64_t axis : some_axes(type.rank(), 0.5)) {
    start[axis] = one_of({0, 1, 2, 8});
    step[axis] = one_of({1, 1, 2, 3});
    stop[axis] = start[axis] + (shape[axis] - 1) * step[axis] + between(1, step[axis]);
    shape[axis] = stop[axis] + between(0, 2);
  }
  return fits(shape) ? ir::slice(make({type.dtype, shape}, depth), start, stop, step) : Value();
}

Value ValueGenerator::pad(const TensorType& type, int64_t depth) {
  Shape shape = type.shape;
  Ints low(type.rank(), 0);
  Ints high = low;
  Ints interior = low;
  for (const int64_t axis : some_axes(type.rank(), 0.5)) {
    low[axis] = between(0, std::min<int64_t>(shape[axis] - 1, 3));
    const int64_t room = shape[axis] - low[axis];
    interior[axis] = one_of({0, 0, 1, 2});
    shape[axis] = std::max<int64_t>(1, ceil_div(room, interior[axis] + 1) - between(0, 2));
    high[axis] = room - (shape[axis] - 1) * (interior[axis] + 1) - 1;
  }
  const Value x = make({type.dtype, shape}, depth);
  return ir::pad(x, low, high, interior, one_of({0.0, 0.0, 1.0}));
}

Value ValueGenerator::concat(const TensorType& type, int64_t depth) {
  if (type.rank() == 0) return {};
  const int64_t axis = between(0, type.rank() - 1);
  Values parts;
  for (int64_t left = type.shape[axis]; left > 0;) {
    TensorType part = type;
    part.shape[axis] =
        parts.size() == 3 ? left : std::min(left, chance(0.5) ? ceil_div(type.shape[axis], 2) : any_size());
    left -= part.shape[axis];
    parts.push_back(make(part, depth - between(0, 1)));
  }
  return ir::concat(parts, axis);
}

Value ValueGenerator::window(const TensorType& type, int64_t depth) {
  if (type.rank() < 2) return {};
  const int64_t axis = between(0, type.rank() - 2);
  const int64_t stride = between(1, 3);
  const int64_t dilation = one_of({1, 1, 2, 3});
  Shape shape(type.shape.begin(), type.shape.end() - 1);
  shape[axis] = (shape[axis] - 1) * stride + (type.shape.back() - 1) * dilation + between(1, stride);
  return fits(shape) ? ir::window(make({type.dtype, shape}, depth), axis, type.shape.back(), stride, dilation)
                     : Value();
}

Value ValueGenerator::pool(const TensorType& type, int64_t depth) {
  if (!is_float(type.dtype) || type.rank() == 0) return {};
  Shape shape = type.shape;
  Ints size;
  Ints stride;
  Ints dilation;
  for (int64_t axis = type.rank() - between(1, std::min<int64_t>(type.rank(), 3)); axis < type.rank();
       ++axis) {
    size.push_back(between(1, 3));
    stride.push_back(one_of({1, 2, 2, 3}));
    dilation.push_back(one_of({1, 1, 1, 2}));
    shape[axis] =
        (shape[axis] - 1) * stride.back() + (size.back() - 1) * dilation.back() + between(1, stride.back());
  }
  if (!fits(shape) || type.elements() * element_count(size) > 2 * max_elements_) return {};
  return max_pool(make({type.dtype, shape}, depth), size, stride, dilation);
}

Value ValueGenerator::resample(const TensorType& type, int64_t depth) {
  if (!is_float(type.dtype) || type.rank() == 0) return {};
  const int64_t axis = between(0, type.rank() - 1);
  Shape shape = type.shape;
  shape[axis] = any_size();
  if (!fits(shape) || type.shape[axis] > 200) return {};
  const int64_t longest = one_of({1, 2, 4, 20});
  const auto shortest = one_of<int64_t>({0, longest});
  ResampleTable table{{0}};
  for (int64_t row = 0; row < type.shape[axis]; ++row) {
    for (int64_t entries = between(shortest, longest); entries > 0; --entries) {
      table.indices.push_back(between(0, shape[axis] - 1));
      table.weights.push_back(static_cast<double>(between(-4, 8)) / 8);
    }
    table.starts.push_back(std::ssize(table.indices));
  }
  return ir::resample(make({type.dtype, shape}, depth), axis, table);
}

Value ValueGenerator::dot(const TensorType& type, int64_t depth) {
  if (!is_float(type.dtype)) return {};
  Shape sizes = type.shape;
  for (int64_t summed = one_of({0, 1, 1, 1, 1, 2, 2}); summed > 0; --summed)
    sizes.push_back(chance(0.15) ? between(300, 2000) : any_size());
  std::array<Ints, 2> axes;
  for (int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    const int64_t side = between(0, 1);
    axes[side].push_back(axis);
    if (axis >= type.rank() || chance(0.2)) axes[1 - side].push_back(axis);
  }
  for (Ints& own : axes) {
    if (chance(0.6)) own = pick(own, permutation(std::ssize(own)));
    if (!fits(pick(sizes, own))) return {};
  }
  if (!affords(sizes)) return {};
  const auto letters = [](const Ints& own) {
    std::string text;
    for (const int64_t axis : own) text += static_cast<char>('a' + axis);
    return text;
  };
  const Values operands{make({type.dtype, pick(sizes, axes[0])}, depth),
                        make({type.dtype, pick(sizes, axes[1])}, depth)};
  return ir::dot(operands[0], operands[1],
                 letters(axes[0]) + "," + letters(axes[1]) + "->" + letters(axis_range(0, type.rank())));
}

Value ValueGenerator::convolution(const TensorType& type, int64_t depth) {
  if (!is_float(type.dtype) || type.rank() < 3) return {};
  const OpDef* def = one_of({&kConv, &kConv, &kConvInputGrad, &kConvWeightGrad});
  const bool gives_weight = def == &kConvWeightGrad;
  ConvGeometry geometry;
  const int64_t channels = type.shape[gives_weight ? 0 : 1];
  geometry.groups = std::gcd(channels, one_of<int64_t>({1, 1, 2, 3, 4, channels, channels}));
  const int64_t others = geometry.groups * one_of({1, 1, 2, 3, 8, 17, 70});
  Shape x{gives_weight ? one_of({1, 2, 5, 19}) : type.shape[0], def == &kConv ? others
                                                                : gives_weight
                                                                    ? type.shape[1] * geometry.groups
                                                                    : channels};
  Shape y{x[0], def == &kConvInputGrad ? others : channels};
  Shape weight{y[1], x[1] / geometry.groups};
  for (int64_t axis = 2; axis < type.rank(); ++axis) {
    const int64_t stride = geometry.stride.emplace_back(one_of({1, 1, 1, 1, 2, 2, 3, 7}));
    const int64_t dilation = geometry.dilation.emplace_back(one_of({1, 1, 1, 1, 2, 3, 12}));
    const int64_t padding =
        geometry.padding.emplace_back(one_of<int64_t>({0, 0, 1, 1, 2, 4, -1, -2, dilation}));
    weight.push_back(gives_weight ? type.shape[axis] : one_of({1, 2, 3, 3, 4, 9}));
    const int64_t overhang = (weight.back() - 1) * dilation - 2 * padding + between(1, stride);
    if (def == &kConvInputGrad) {
      x.push_back(type.shape[axis]);
      y.push_back(std::max<int64_t>(1, (x.back() - overhang) / stride + 1));
    } else {
      y.push_back(gives_weight ? any_size() : type.shape[axis]);
      x.push_back(std::max<int64_t>(1, (y.back() - 1) * stride + overhang));
    }
  }
  if (!fits(x) || !fits(y) || !fits(weight)) return {};
  if (!affords({element_count(y), element_count(weight) / y[1]})) return {};
  const Value first = make({type.dtype, def == &kConvInputGrad ? y : x}, depth);
  const Value second = make({type.dtype, gives_weight ? y : weight}, depth - 1);
  return (def == &kConv  ? conv
          : gives_weight ? conv_weight_grad
                         : conv_input_grad)(first, second, geometry, type.shape);
}

}  // namespace gradplan::test

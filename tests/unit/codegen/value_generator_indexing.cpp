// The rules for the ops of ir/indexing.h.

#include "ir/axes.h"
#include "ir/indexing.h"
#include "tests/unit/codegen/value_generator.h"

namespace gradplan::test {

using namespace ir;

Value ValueGenerator::indices(const Shape& shape, int64_t size, int64_t depth) {
  const Ints axes = some_axes(std::ssize(shape), 0.7);
  const TensorType type{one_of({DType::i64, DType::i64, DType::i32, DType::u8}), pick(shape, axes)};
  Value index = make(type, depth - 1);
  if (chance(0.8) && type.rank() > 0) {
    const Value scattered = index * 7.0 + iota(builder_, type, between(0, type.rank() - 1));
    index = fmod(scattered, static_cast<double>(size + 2)) - 1.0;
  }
  return ir::broadcast(index, shape, axes);
}

Value ValueGenerator::gather(const TensorType& type, int64_t depth) {
  if (type.rank() == 0) return {};
  const int64_t axis = between(0, type.rank() - 1);
  TensorType table = type;
  table.shape[axis] = any_size();
  if (!fits(table.shape)) return {};
  const Value x = make(table, depth);
  return ir::gather(x, indices(type.shape, table.shape[axis], depth), axis);
}

Value ValueGenerator::scatter(const TensorType& type, int64_t depth) {
  if (type.rank() == 0) return {};
  const int64_t axis = between(0, type.rank() - 1);
  TensorType terms = type;
  terms.shape[axis] = any_size();
  if (!fits(terms.shape)) return {};
  const OpDef* kind = type.dtype == DType::boolean
                          ? &kScatterSet
                          : one_of({&kScatterAdd, &kScatterAdd, &kScatterSet, &kScatterMax, &kScatterMin});
  const Values operands{chance(0.2) ? constant(builder_, type, one_of({0.0, 1.0})) : make(type, depth - 1),
                        indices(terms.shape, type.shape[axis], depth), make(terms, depth)};
  return ir::scatter(*kind, operands[0], operands[1], operands[2], axis);
}

Value ValueGenerator::sort(const TensorType& type, int64_t depth) {
  if (type.rank() == 0) return {};
  const int64_t axis = between(0, type.rank() - 1);
  const bool gives_positions = type.dtype == DType::i64;
  TensorType keys{gives_positions ? any_dtype() : type.dtype, type.shape};
  if (chance(0.6)) keys.shape[axis] += chance(0.5) ? any_size() : between(100, 3000);
  if (!fits(keys.shape)) return {};
  const Value x = make(keys, depth);
  const Value order = argsort(x, axis, type.shape[axis], chance(0.5));
  return gives_positions ? order : ir::gather(x, order, axis);
}

Value ValueGenerator::cumsum(const TensorType& type, int64_t depth) {
  if (type.rank() == 0 || type.dtype == DType::boolean) return {};
  const Value x = make(type, depth);
  const int64_t axis = between(0, type.rank() - 1);
  return ir::cumsum(x, axis, chance(0.5));
}

Value ValueGenerator::attention(const TensorType& type, int64_t depth) {
  if (type.rank() < 2 || !is_float(type.dtype)) return {};
  const int64_t queries = type.shape[type.rank() - 2];
  const int64_t keys = any_size();
  const int64_t width = one_of({1, 3, 8, 17});
  const auto matrices = [&](int64_t rows, int64_t columns) {
    TensorType each = type;
    each.shape[type.rank() - 2] = rows;
    each.shape.back() = columns;
    return each;
  };
  const Types types{matrices(queries, width), matrices(keys, width), matrices(keys, type.shape.back()),
                    matrices(queries, keys)};
  if (!std::ranges::all_of(types, [&](const TensorType& each) { return fits(each.shape); })) return {};
  if (!affords({types[3].elements(), width + type.shape.back()})) return {};
  const Values in{sin(make(types[0], depth - 1)), sin(make(types[1], depth - 1)), make(types[2], depth)};
  Scoring scoring{.causal = chance(0.5), .scale = 0.5};
  if (chance(0.5)) {
    const Value open = make({DType::boolean, types[3].shape}, 0);
    scoring.mask = select(open, make(types[3], 0), -HUGE_VAL);
  }
  if (chance(0.3)) scoring.kept = make({DType::boolean, types[3].shape}, 0);
  return ir::attention(in[0], in[1], in[2], scoring);
}

Value ValueGenerator::division(const TensorType& type, int64_t depth) {
  if (type.dtype == DType::boolean) return {};
  const Values in{make(type, depth), make(type, depth - 1)};
  if (is_float(type.dtype)) return fmod(in[0], abs(in[1]) + 0.5);
  return binary(*one_of({&kFloorDiv, &kFmod}), in[0], in[1] - 2.0);
}

Value ValueGenerator::dense_constant(const TensorType& type) {
  return tensor(builder_, generate(type, [&](const Ints&) {
                  return make_scalar(type.dtype,
                                     static_cast<double>(between(is_float(type.dtype) ? -16 : 0, 31)) / 4);
                }));
}

}  // namespace gradplan::test

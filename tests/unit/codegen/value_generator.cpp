#include "tests/unit/codegen/value_generator.h"

#include <utility>

#include "ir/axes.h"
#include "ir/special.h"

namespace gradplan::test {

using namespace ir;

namespace {

constexpr int64_t kMaxRank = 5;
constexpr int64_t kLargeElements = 200000;
constexpr int64_t kLargeProducts = 1000000;
// Bounds a contraction's products, as a multiple of the largest tensor.
constexpr int64_t kProductsPerElement = 16;

}  // namespace

ValueGenerator::ValueGenerator(Module& module, Builder& builder, uint64_t seed, Scale scale)
    : module_(module),
      builder_(builder),
      random_(seed, "program"),
      // Only the largest give a CPU kernel several tiles.
      max_elements_(scale == Scale::huge    ? kMaxElements
                    : scale == Scale::large ? kLargeElements
                                            : one_of({300, 1000, 3000, 3000, 10000, 10000, 10000, 80000})),
      floats_(
          one_of<std::vector<DType>>({{DType::f32}, {DType::f32}, {DType::f64}, {DType::f32, DType::f64}})) {}

Value ValueGenerator::make(const TensorType& type, int64_t depth) {
  using G = ValueGenerator;
  static constexpr std::array<Rule, 41> kRules{&G::shared,
                                               &G::shared,
                                               &G::shared,
                                               &G::real_function,
                                               &G::real_function,
                                               &G::arithmetic,
                                               &G::arithmetic,
                                               &G::arithmetic,
                                               &G::logic,
                                               &G::choice,
                                               &G::conversion,
                                               &G::reduction,
                                               &G::reduction,
                                               &G::normalization,
                                               &G::classification,
                                               &G::broadcast,
                                               &G::reshape,
                                               &G::transpose,
                                               &G::slice,
                                               &G::pad,
                                               &G::concat,
                                               &G::window,
                                               &G::pool,
                                               &G::resample,
                                               &G::dot,
                                               &G::dot,
                                               &G::convolution,
                                               &G::convolution,
                                               &G::gather,
                                               &G::gather,
                                               &G::scatter,
                                               &G::scatter,
                                               &G::sort,
                                               &G::cumsum,
                                               &G::attention,
                                               &G::division,
                                               &G::scan,
                                               &G::cond,
                                               &G::steered_gradient,
                                               &G::real_function,
                                               &G::special_function};
  if (depth <= 0) {
    const Value known = chance(0.5) ? shared(type, 0) : Value();
    return known ? known : keep(source(type));
  }
  while (true) {
    Rule rule = !is_float(type.dtype) && chance(0.25) ? &G::logic : one_of(kRules);
    if (favours_convolutions_ && chance(0.7)) rule = &G::convolution;
    if (const Value value = (this->*rule)(type, depth - (chance(0.75) ? 1 : 2))) {
      internal_check(value.type() == type, "made a {} of the wrong type", value.op().def->name);
      return keep(value);
    }
  }
}

Value ValueGenerator::make_exact(const TensorType& type, int64_t depth) {
  exact_ = true;
  Values others = std::exchange(values_, {});
  const Value value = make(type, depth);
  values_.insert(values_.begin(), others.begin(), others.end());
  exact_ = false;
  return value;
}

Value ValueGenerator::make_large_contraction() {
  const Rule rule = one_of({&ValueGenerator::dot, &ValueGenerator::convolution});
  while (true) {
    const TensorType type = any_type();
    min_products_ = kLargeProducts;
    if (const Value value = (this->*rule)(type, one_of({0, 0, 1}))) return keep(value);
  }
}

Value ValueGenerator::make_convolutions() {
  favours_convolutions_ = true;
  max_elements_ = one_of({3000, 10000, 30000});
  while (true) {
    const TensorType type = any_type();
    if (type.rank() < 3 || type.shape[1] == 1) continue;
    if (const Value value = convolution(type, between(0, 2))) return keep(value);
  }
}

Value ValueGenerator::new_state(const TensorType& type) {
  module_.state.push_back({fmt::format("s{}", module_.state.size()), type});
  return read(builder_, module_.state.back());
}

TensorType ValueGenerator::any_type() {
  TensorType type{any_dtype(), Shape(one_of({0, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5}), 1)};
  const int64_t limit = max_elements_ / one_of({1, 2, 8});
  for (int64_t attempt = 0; attempt < 2 * type.rank(); ++attempt) {
    Shape shape = type.shape;
    const int64_t axis = between(0, type.rank() - 1);
    shape[axis] = shape[axis] > 1 && chance(0.2) ? shape[axis] * 6 : std::max(shape[axis], any_size());
    if (is_valid_shape(shape) && element_count(shape) <= limit) type.shape = shape;
  }
  return type;
}

Value ValueGenerator::keep(Value value) {
  if (!contains(values_, value)) values_.push_back(value);
  return value;
}

Ints ValueGenerator::permutation(int64_t rank) {
  Ints axes = axis_range(0, rank);
  for (int64_t i = 1; i < rank; ++i) std::swap(axes[i], axes[between(0, i)]);
  return axes;
}

int64_t ValueGenerator::any_size() {
  if (max_elements_ == kMaxElements && chance(0.4)) {
    const int64_t power = int64_t{1} << one_of({10, 12, 16, 20, 24, 30, 31, 32, 40, 45});
    return power + one_of({0, 0, 0, 1, -1});
  }
  return one_of({1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 32, 33, 64, 65, 130});
}

DType ValueGenerator::any_dtype() {
  return !exact_ && chance(0.7) ? one_of(floats_)
                                : one_of({DType::i64, DType::i32, DType::u8, DType::boolean});
}

Ints ValueGenerator::some_axes(int64_t rank, double probability) {
  Ints axes = axis_range(0, rank);
  std::erase_if(axes, [&](int64_t) { return !chance(probability); });
  return axes;
}

bool ValueGenerator::fits(const Shape& shape) const {
  return std::ssize(shape) <= kMaxRank && is_valid_shape(shape) && element_count(shape) <= max_elements_;
}

bool ValueGenerator::affords(const Shape& sizes) {
  if (max_elements_ == kMaxElements) return true;
  const int64_t products = element_count(sizes);
  // The minimum is for one contraction, and not for its operands.
  return products >= std::exchange(min_products_, 0) && products <= kProductsPerElement * max_elements_;
}

Value ValueGenerator::source(const TensorType& type) {
  if (chance(0.05)) return constant(builder_, type, one_of({0.0, 1.0, -1.0, 2.0, 0.5}));
  if (type.rank() > 0 && chance(0.03)) return iota(builder_, type, between(0, type.rank() - 1));
  if (type.elements() <= 100 && chance(0.1)) return dense_constant(type);
  if (type.dtype == DType::f32 && chance(0.03)) {
    const Values keys{source({DType::i64, {}}), source({DType::i64, {}})};
    return ir::random(keys[0], keys[1], between(0, 3), type.shape);
  }
  return chance(0.3) ? new_state(type) : input(builder_, fmt::format("x{}", inputs_++), type);
}

Value ValueGenerator::shared(const TensorType& type, int64_t /*depth*/) {
  Values candidates = values_;
  std::erase_if(candidates,
                [&](Value x) { return x.dtype() != type.dtype || x.type().elements() != type.elements(); });
  if (candidates.empty()) return {};
  const Value x = one_of(candidates);
  if (x.shape() == type.shape && chance(0.8)) return x;
  return ir::reshape(ir::transpose(x, permutation(x.rank())), type.shape);
}

Value ValueGenerator::real_function(const TensorType& type, int64_t depth) {
  if (!is_float(type.dtype)) return {};
  const Value x = make(type, depth);
  switch (between(0, 5)) {
    case 0: return apply(*one_of({&kSqrt, &kRsqrt, &kLog, &kLog1p}), {x * x + 0.5});
    case 1: return apply(*one_of({&kExp, &kExpm1}), {sin(x)});
    case 2: {
      const Value exponent =
          chance(0.5) ? cos(make(type, depth)) : full_like(x, one_of({0.0, 1.0, 2.0, 3.0, -0.5}));
      return pow(abs(x) + 0.5, exponent);
    }
    case 3: return make(type, depth) / (x * x + 1.0);
    default:
      return apply(*one_of({&kTanh, &kLogistic, &kErf, &kFloor, &kRelu, &kRelu, &kSoftplus, &kStopGradient}),
                   {x});
  }
}

Value ValueGenerator::special_function(const TensorType& type, int64_t depth) {
  if (!is_float(type.dtype)) return {};
  const Value x = tanh(make(type, depth));
  switch (between(0, 4)) {
    case 0: return atan2(make(type, depth - 1), x - 1.5);
    case 1: return erfc(x);
    case 2: return apply(kErfinv, {x * 0.75});
    case 3: return lgamma(x + 4.0);
    default: return polygamma(x + 3.0, between(0, 1));
  }
}

Value ValueGenerator::arithmetic(const TensorType& type, int64_t depth) {
  if (type.dtype == DType::boolean) return {};
  const Value x = make(type, depth);
  if (chance(0.15)) return apply(*one_of({&kNeg, &kNeg, &kAbs, &kSign}), {x});
  const Value y = chance(0.15) ? full_like(x, one_of({0.0, 1.0, -1.0, 3.0, 0.25})) : make(type, depth);
  return binary(*one_of({&kAdd, &kAdd, &kSub, &kMul, &kMul, &kMul, &kMaximum, &kMinimum}), x, y);
}

Value ValueGenerator::logic(const TensorType& type, int64_t depth) {
  if (is_float(type.dtype)) return {};
  if (type.dtype == DType::boolean && chance(0.6)) {
    const TensorType compared{any_dtype(), type.shape};
    const Values operands{make(compared, depth), make(compared, depth)};
    return apply(*one_of({&kEq, &kNe, &kLt, &kLe}), operands);
  }
  if (chance(0.2)) return ~make(type, depth);
  const Values operands{make(type, depth), make(type, depth)};
  const bool shifts = is_integer(type.dtype) && chance(0.4);
  return apply(shifts ? *one_of({&kShiftLeft, &kShiftRight}) : *one_of({&kAnd, &kOr, &kXor}), operands);
}

Value ValueGenerator::choice(const TensorType& type, int64_t depth) {
  return apply(kSelect,
               {make({DType::boolean, type.shape}, depth), make(type, depth), make(type, depth - 1)});
}

Value ValueGenerator::conversion(const TensorType& type, int64_t depth) {
  Value x = make({any_dtype(), type.shape}, depth);
  // Large integers would round, and dwarf every float beside them.
  if (is_integer(x.dtype()) && is_float(type.dtype))
    x = minimum(maximum(x, x.dtype() == DType::u8 ? 0.0 : -9.0), 200.0);
  return convert(x, type.dtype);
}

Value ValueGenerator::reduction(const TensorType& type, int64_t depth) {
  if (type.dtype == DType::boolean) return {};
  Shape shape = type.shape;
  Ints axes = permutation(type.rank() + one_of({1, 1, 2, 3}));
  axes.resize(axes.size() - type.rank());
  std::ranges::sort(axes);
  for (const int64_t axis : axes)
    shape.insert(shape.begin() + axis, chance(0.1) ? between(500, 20000) : any_size());
  if (!fits(shape)) return {};
  const Value x = make({type.dtype, shape}, depth);
  if (is_float(type.dtype) && chance(0.1)) return vector_norm(x, axes);
  if (is_float(type.dtype) && chance(0.15)) {
    const Moments both = moments(x, axes);
    return one_of({keep(both.mean), keep(both.variance)});
  }
  return apply(*one_of({&kReduceSum, &kReduceSum, &kReduceMax, &kReduceMin}), {x}, {{"axes", axes}});
}

Value ValueGenerator::normalization(const TensorType& type, int64_t depth) {
  if (!is_float(type.dtype) || type.rank() == 0) return {};
  const Value x = make(type, depth);
  const Ints axes = some_axes(type.rank(), 0.6);
  switch (between(0, 3)) {
    case 0: return softmax(x, between(0, type.rank() - 1));
    case 1: return log_softmax(x, between(0, type.rank() - 1));
    case 2: return normalize(x, axes, 0.125);
    default: return x * spread(keep(mean(abs(x), axes)), type.shape, axes);
  }
}

Value ValueGenerator::classification(const TensorType& type, int64_t depth) {
  const int64_t axis = between(0, type.rank());
  Shape shape = type.shape;
  shape.insert(shape.begin() + axis, any_size());
  if (!fits(shape) || exact_) return {};
  if (type.dtype == DType::i64) return argmax(make({one_of(floats_), shape}, depth), axis);
  if (!is_float(type.dtype)) return {};
  const Value logits = make({type.dtype, shape}, depth);
  return cross_entropy(logits, make({one_of({DType::i64, DType::i32, DType::u8}), type.shape}, 0), axis);
}

}  // namespace gradplan::test

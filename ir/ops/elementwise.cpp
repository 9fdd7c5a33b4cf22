#include <bit>
#include <cmath>
#include <numbers>

#include "ir/indexing.h"
#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

/// How an op acts on one element. It accepts the types that it has a function for.
struct Arithmetic {
  double (*real)(double, double) = nullptr;
  int64_t (*integer)(int64_t, int64_t) = nullptr;
  bool takes_booleans = false;
};

// Vector operations for each element. Every other op here takes one.
constexpr double kDivisionCost = 8;
constexpr double kSeriesCost = 25;
constexpr double kLongCost = 60;

using Jvp = std::function<Values(const Op&, const Values&)>;
using Transpose = std::function<Value(const Op&, size_t, Value)>;

// Unsigned arithmetic wraps where signed arithmetic would be undefined.
uint64_t bits(int64_t value) { return std::bit_cast<uint64_t>(value); }
int64_t wrap(uint64_t value) { return std::bit_cast<int64_t>(value); }

Tensor map(const Op& op, const std::function<Scalar(size_t)>& element) {
  Tensor result(op.type());
  for (size_t i = 0; i < result.elements.size(); ++i) result.elements[i] = element(i);
  return result;
}

OpDef arithmetic(std::string_view name, int operands, Arithmetic math, Jvp jvp = {},
                 Transpose transpose = {}) {
  const auto infer = [math](const Op& op) {
    const TensorType& type = op.operands.front().type();
    expect_same_type(op, type, op.operands.back().type());
    const bool accepted = is_float(type.dtype)     ? math.real != nullptr
                          : is_integer(type.dtype) ? math.integer != nullptr
                                                   : math.takes_booleans;
    expect(accepted, op, "does not take {}", to_string(type.dtype));
    return Types{type};
  };
  const auto evaluate = [math](const Op& op, Tensors in) {
    const DType dtype = op.type().dtype;
    return map(op, [&](size_t i) {
      const Scalar x = in.front()->elements[i];
      const Scalar y = in.back()->elements[i];
      if (is_float(dtype)) return Scalar{.real = math.real(x.real, y.real)};
      const int64_t result = math.integer(x.integer, y.integer);
      return make_scalar(dtype, dtype == DType::boolean ? result & 1 : result);
    });
  };
  return {.name = name,
          .operands = operands,
          .infer = infer,
          .evaluate = evaluate,
          .jvp = std::move(jvp),
          .transpose = std::move(transpose),
          .axes = keeps_every_axis,
          .cost = operations(1)};
}

OpDef costing(double count, OpDef def) {
  def.cost = operations(count);
  return def;
}

/// A function of one float. `rule` gives the tangent from the operand x, the result y and x's tangent.
OpDef smooth(std::string_view name, double cost, double (*real)(double, double),
             Value (*rule)(Value x, Value y, Value dx)) {
  return costing(cost, arithmetic(name, 1, {real}, [rule](const Op& op, const Values& tangents) {
                   return Values{rule(op.operands[0], op.result(), tangents[0])};
                 }));
}

template <class Compare>
OpDef comparison(std::string_view name) {
  return {.name = name,
          .operands = 2,
          .infer =
              [](const Op& op) {
                expect_same_type(op, op.operands[0].type(), op.operands[1].type());
                return Types{{DType::boolean, op.operands[0].shape()}};
              },
          .evaluate =
              [](const Op& op, Tensors in) {
                return map(op, [&](size_t i) {
                  const Scalar x = in[0]->elements[i];
                  const Scalar y = in[1]->elements[i];
                  const bool holds = is_float(in[0]->type.dtype) ? Compare()(x.real, y.real)
                                                                 : Compare()(x.integer, y.integer);
                  return Scalar{.integer = holds ? 1 : 0};
                });
              },
          .axes = keeps_every_axis,
          .cost = operations(1)};
}

/// A logical shift by a count that is taken modulo the type's width.
OpDef shift(std::string_view name, bool left) {
  OpDef def = arithmetic(name, 2, {.integer = [](int64_t x, int64_t) { return x; }});
  def.evaluate = [left](const Op& op, Tensors in) {
    const int64_t width = 8 * byte_size(op.type().dtype);
    return map(op, [&](size_t i) {
      const uint64_t x = bits(in[0]->elements[i].integer) & (~uint64_t{0} >> (64 - width));
      const int64_t count = in[1]->elements[i].integer & (width - 1);
      return make_scalar(op.type().dtype, wrap(left ? x << count : x >> count));
    });
  };
  return def;
}

/// At a tie each operand gets half. `loses(a, b)` says where a is not chosen.
Jvp extremum_jvp(Value (*loses)(const Operand&, const Operand&)) {
  return [loses](const Op& op, const Values& tangents) {
    const Value tie = eq(op.operands[0], op.operands[1]);
    const auto part = [&](size_t i) {
      if (!tangents[i]) return Value();
      return select(loses(op.operands[i], op.operands[1 - i]), 0.0,
                    tangents[i] * select(tie, 0.5, full_like(tangents[i], 1)));
    };
    const Value first = part(0);
    return Values{add_or_null(first, part(1))};
  };
}

Values pow_jvp(const Op& op, const Values& tangents) {
  const Value x = op.operands[0];
  const Value y = op.operands[1];
  Value sum;
  // The selects come before the operations that would make a NaN, so that higher derivatives stay finite.
  if (tangents[0]) sum = tangents[0] * (y * pow(x, select(eq(y, 0.0), 0.0, y - 1.0)));
  if (tangents[1]) {
    const Value slope = op.result() * log(select(eq(x, 0.0) & ge(y, 0.0), 1.0, x));
    sum = add_or_null(sum, tangents[1] * slope);
  }
  return {sum};
}

Values div_jvp(const Op& op, const Values& tangents) {
  const Value y = op.operands[1];
  const Value first = tangents[0] ? tangents[0] / y : Value();
  return {add_or_null(first, tangents[1] ? tangents[1] * -(op.result() / y) : Value())};
}

Values fmod_jvp(const Op& op, const Values& tangents) {
  if (!tangents[1]) return {tangents[0]};
  const Value ratio = op.operands[0] / op.operands[1];
  const Value whole = floor(abs(ratio));
  return {add_or_null(tangents[0], tangents[1] * (whole * -sign(ratio)))};
}

int64_t truncated_remainder(int64_t x, int64_t y) { return y == 0 || y == -1 ? 0 : x % y; }

int64_t floored_quotient(int64_t x, int64_t y) {
  if (y == 0 || y == -1) return wrap(bits(x) * bits(y));
  return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
}

double with_nan(double x, double y, double result) { return std::isnan(x) || std::isnan(y) ? x + y : result; }

}  // namespace

// clang-format off
const OpDef kSqrt = smooth("sqrt", kDivisionCost, [](double x, double) { return std::sqrt(x); },
                           [](Value, Value y, Value dx) { return dx / (y * 2.0); });
const OpDef kRsqrt = smooth("rsqrt", kDivisionCost, [](double x, double) { return 1 / std::sqrt(x); },
                            [](Value, Value y, Value dx) { return dx * (y * y * y * -0.5); });
const OpDef kExp = smooth("exp", kSeriesCost, [](double x, double) { return std::exp(x); },
                          [](Value, Value y, Value dx) { return dx * y; });
const OpDef kExpm1 = smooth("expm1", kSeriesCost, [](double x, double) { return std::expm1(x); },
                            [](Value x, Value, Value dx) { return dx * exp(x); });
const OpDef kLog = smooth("log", kSeriesCost, [](double x, double) { return std::log(x); },
                          [](Value x, Value, Value dx) { return dx / x; });
const OpDef kLog1p = smooth("log1p", kSeriesCost, [](double x, double) { return std::log1p(x); },
                            [](Value x, Value, Value dx) { return dx / (x + 1.0); });
const OpDef kTanh = smooth("tanh", kSeriesCost, [](double x, double) { return std::tanh(x); },
                           [](Value, Value y, Value dx) { return dx * (1.0 - y * y); });
const OpDef kLogistic = smooth("logistic", kSeriesCost,
                               [](double x, double) { return 1 / (1 + std::exp(-x)); },
                               [](Value, Value y, Value dx) { return dx * (y * (1.0 - y)); });
const OpDef kErf = smooth("erf", kSeriesCost, [](double x, double) { return std::erf(x); },
                          [](Value x, Value, Value dx) { return dx * (exp(-(x * x)) * (2 * std::numbers::inv_sqrtpi)); });
const OpDef kSin = smooth("sin", kSeriesCost, [](double x, double) { return std::sin(x); },
                          [](Value x, Value, Value dx) { return dx * cos(x); });
const OpDef kCos = smooth("cos", kSeriesCost, [](double x, double) { return std::cos(x); },
                          [](Value x, Value, Value dx) { return dx * -sin(x); });

const OpDef kNeg = arithmetic("neg", 1,
    {[](double x, double) { return -x; }, [](int64_t x, int64_t) { return wrap(0 - bits(x)); }},
    linear_jvp, [](const Op&, size_t, Value cotangent) { return -cotangent; });
const OpDef kAbs = arithmetic("abs", 1,
    {[](double x, double) { return std::fabs(x); }, [](int64_t x, int64_t) { return x < 0 ? wrap(0 - bits(x)) : x; }},
    [](const Op& op, const Values& tangents) { return Values{tangents[0] * sign(op.operands[0])}; });
const OpDef kSign = arithmetic("sign", 1,
    {[](double x, double) { return (x > 0 ? 1.0 : 0.0) - (x < 0 ? 1.0 : 0.0); },
     [](int64_t x, int64_t) { return std::clamp<int64_t>(x, -1, 1); }});
const OpDef kFloor = arithmetic("floor", 1, {[](double x, double) { return std::floor(x); }});

const OpDef kAdd = arithmetic("add", 2,
    {[](double x, double y) { return x + y; }, [](int64_t x, int64_t y) { return wrap(bits(x) + bits(y)); }},
    [](const Op&, const Values& tangents) { return Values{add_or_null(tangents[0], tangents[1])}; },
    [](const Op&, size_t, Value cotangent) { return cotangent; });
const OpDef kSub = arithmetic("sub", 2,
    {[](double x, double y) { return x - y; }, [](int64_t x, int64_t y) { return wrap(bits(x) - bits(y)); }},
    [](const Op&, const Values& tangents) {
      if (!tangents[1]) return Values{tangents[0]};
      return Values{tangents[0] ? tangents[0] - tangents[1] : -tangents[1]};
    },
    [](const Op&, size_t index, Value cotangent) { return index == 0 ? cotangent : -cotangent; });
const OpDef kMul = arithmetic("mul", 2,
    {[](double x, double y) { return x * y; }, [](int64_t x, int64_t y) { return wrap(bits(x) * bits(y)); }},
    bilinear_jvp, [](const Op& op, size_t index, Value cotangent) { return cotangent * op.operands[1 - index]; });
const OpDef kDiv = costing(kDivisionCost, arithmetic("div", 2, {[](double x, double y) { return x / y; }},
    div_jvp, [](const Op& op, size_t, Value cotangent) { return cotangent / op.operands[1]; }));
const OpDef kFloorDiv = costing(kLongCost, arithmetic("floor_div", 2, {.integer = floored_quotient}));
const OpDef kFmod = costing(kLongCost, arithmetic("fmod", 2,
    {[](double x, double y) { return std::fmod(x, y); }, truncated_remainder}, fmod_jvp));
const OpDef kPow = costing(kLongCost, arithmetic("pow", 2,
    {[](double x, double y) { return std::pow(x, y); }}, pow_jvp));
const OpDef kMaximum = arithmetic("maximum", 2,
    {[](double x, double y) { return with_nan(x, y, std::max(x, y)); }, [](int64_t x, int64_t y) { return std::max(x, y); }},
    extremum_jvp(lt));
const OpDef kMinimum = arithmetic("minimum", 2,
    {[](double x, double y) { return with_nan(x, y, std::min(x, y)); }, [](int64_t x, int64_t y) { return std::min(x, y); }},
    extremum_jvp(gt));

const OpDef kNot = arithmetic("not", 1, {nullptr, [](int64_t x, int64_t) { return ~x; }, true});
const OpDef kAnd = arithmetic("and", 2, {nullptr, [](int64_t x, int64_t y) { return x & y; }, true});
const OpDef kOr = arithmetic("or", 2, {nullptr, [](int64_t x, int64_t y) { return x | y; }, true});
const OpDef kXor = arithmetic("xor", 2, {nullptr, [](int64_t x, int64_t y) { return x ^ y; }, true});
// clang-format on

const OpDef kShiftLeft = shift("shift_left", true);
const OpDef kShiftRight = shift("shift_right", false);
const OpDef kEq = comparison<std::equal_to<>>("eq");
const OpDef kNe = comparison<std::not_equal_to<>>("ne");
const OpDef kLt = comparison<std::less<>>("lt");
const OpDef kLe = comparison<std::less_equal<>>("le");

const OpDef kSelect{
    .name = "select",
    .operands = 3,
    .infer =
        [](const Op& op) {
          const TensorType& type = op.operands[1].type();
          expect_same_type(op, op.operands[0].type(), {DType::boolean, type.shape});
          expect_same_type(op, type, op.operands[2].type());
          return Types{type};
        },
    .evaluate =
        [](const Op& op, Tensors in) {
          return map(op, [&](size_t i) { return in[in[0]->elements[i].integer != 0 ? 1 : 2]->elements[i]; });
        },
    .jvp = [](const Op& op,
              const Values& tangents) { return linear_jvp(op, {op.operands[0], tangents[1], tangents[2]}); },
    .transpose =
        [](const Op& op, size_t index, Value cotangent) {
          return index == 1 ? select(op.operands[0], cotangent, 0.0) : select(op.operands[0], 0.0, cotangent);
        },
    .axes = keeps_every_axis,
    .cost = operations(1)};

const OpDef kConvert{.name = "convert",
                     .declares_type = true,
                     .infer = [](const Op& op) { return Types{{op.type().dtype, op.operands[0].shape()}}; },
                     .evaluate =
                         [](const Op& op, Tensors in) {
                           const DType dtype = op.type().dtype;
                           return map(op, [&](size_t i) {
                             const Scalar x = in[0]->elements[i];
                             return is_float(in[0]->type.dtype) ? make_scalar(dtype, x.real)
                                                                : make_scalar(dtype, x.integer);
                           });
                         },
                     .jvp = linear_jvp,
                     .transpose = [](const Op& op, size_t,
                                     Value cotangent) { return convert(cotangent, op.operands[0].dtype()); },
                     .axes = keeps_every_axis,
                     .cost = operations(1)};

Value apply(const OpDef& def, const Values& operands, Attributes attributes, std::optional<TensorType> type) {
  return operands.front().builder().add(def, operands, std::move(attributes), std::move(type)).front();
}

Value binary(const OpDef& def, const Operand& x, const Operand& y) {
  return apply(def, {x.like(y.value), y.like(x.value)});
}

Value select(Value condition, const Operand& if_true, const Operand& if_false) {
  return apply(kSelect, {condition, if_true.like(if_false.value), if_false.like(if_true.value)});
}

Value convert(Value x, DType dtype) {
  return x.dtype() == dtype ? x : apply(kConvert, {x}, {}, TensorType{dtype, x.shape()});
}

}  // namespace gradplan::ir

#include "ir/special.h"

#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kMaxOrder = 64;
/// B2, B4, B6...
constexpr std::array kBernoulli{1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730, 7.0 / 6};
/// From here on, the asymptotic series with those numbers are exact in f64.
constexpr int kAsymptotic = 10;

Types same_float(const Op& op) {
  expect_float(op, op.operands[0]);
  expect_same_type(op, op.operands[0].type(), op.operands.back().type());
  return {op.operands[0].type()};
}

/// The coefficients start with the constant.
Value polynomial(const Reals& coefficients, Value x) {
  Value sum = full_like(x, coefficients.back());
  for (auto next = coefficients.rbegin() + 1; next != coefficients.rend(); ++next) {
    sum = *next == 0 ? sum * x : sum * x + *next;
  }
  return sum;
}

double factorial(int64_t n) { return std::tgamma(static_cast<double>(n + 1)); }

// Folds the plane onto angles within pi / 8, where the Taylor series is short.
Value atan2_body(Value y, Value x) {
  const Value across = abs(x);
  const Value up = abs(y);
  const Value larger = maximum(across, up);
  const Value slope = select(eq(across, up), sign(larger), minimum(across, up) / larger);
  const Value steep = gt(slope, std::numbers::sqrt2 - 1);
  const Value reduced = select(steep, (slope - 1.0) / (slope + 1.0), slope);
  Reals series(x.dtype() == DType::f64 ? 20 : 9);
  for (size_t k = 0; k < series.size(); ++k)
    series[k] = (k % 2 == 0 ? 1 : -1) / static_cast<double>(2 * k + 1);
  Value angle = reduced * polynomial(series, reduced * reduced);
  angle = select(steep, angle + pi / 4, angle);
  angle = select(gt(up, across), pi / 2 - angle, angle);
  angle = select(signbit(x), pi - angle, angle);
  return select(signbit(y), -angle, angle);
}

Values atan2_jvp(const Op& op, const Values& tangents) {
  const Value y = op.operands[0];
  const Value x = op.operands[1];
  const Value squared = x * x + y * y;
  const Value divisor = select(eq(squared, 0.0), 1.0, squared);
  const Value first = tangents[0] ? tangents[0] * (x / divisor) : Value();
  return {add_or_null(first, tangents[1] ? tangents[1] * -(y / divisor) : Value())};
}

// The trapezoidal rule on erfc's integral over the real line, with the term for its pole (Matta and Reichel).
Value erfc_body(Value x) {
  const double step = x.dtype() == DType::f64 ? 0.5 : 0.7;
  const double reach = pi / step;
  const Value z = minimum(x, 30.0);
  const Value squared = z * z;
  Value sum = 0.5 / squared;
  for (int n = 1; n * step < reach; ++n) {
    const double node = n * step;
    sum = sum + std::exp(-node * node) / (squared + node * node);
  }
  const Value pole = select(lt(z, reach), -2.0 / expm1(z * (2 * reach)), 0.0);
  const Value tail = exp(-squared) * (z * sum * (2 / reach)) + pole;
  return select(lt(x, 0.5), 1.0 - erf(x), tail);
}

// Winitzki's approximation, then Halley's method.
Value erfinv_body(Value x) {
  constexpr double kShape = 0.147;
  const Value a = abs(x);
  const Value central = lt(a, 0.5);
  const Value logarithm = select(central, log1p(-(a * a)), log((1.0 - a) * (1.0 + a)));
  const Value middle = logarithm * 0.5 + 2 / (pi * kShape);
  const Value excess = logarithm * (-1 / kShape);
  Value y = sqrt(excess / (sqrt(middle * middle + excess) + middle));
  for (int round = 0; round < (x.dtype() == DType::f64 ? 3 : 2); ++round) {
    const Value residual = select(central, erf(y) - a, (1.0 - a) - erfc(y));
    y = y - residual / (exp(-(y * y)) * (2 * inv_sqrtpi) + y * residual);
  }
  return select(eq(a, 1.0), kInfinity, y) * sign(x);
}

/// pi times the distance from the nearest integer, with its sign.
Value angle_from_pole(Value x) { return (x - floor(x + 0.5)) * pi; }

// Stirling's series, reached by the recurrence and the reflection formula.
Value lgamma_body(Value x) {
  const Value negative = lt(x, 0.0);
  const Value z = select(negative, 1.0 - x, x);
  const Value near = lt(z, kAsymptotic);
  Value rising = z;
  for (int k = 1; k < kAsymptotic; ++k) rising = rising * (z + k);
  const Value far = select(near, z + kAsymptotic, z);
  Reals series;
  for (int k = 1; k <= std::ssize(kBernoulli); ++k)
    series.push_back(kBernoulli.at(k - 1) / (2 * k * (2 * k - 1)));
  const Value stirling = (far - 0.5) * (log(far) - 1.0) + (std::log(2 * pi) - 1) / 2 +
                         polynomial(series, 1.0 / (far * far)) / far;
  const Value positive = stirling - log(select(near, rising, 1.0));
  const Value reflected = log(pi / abs(sin(angle_from_pole(x)))) - positive;
  const Value result = select(eq(x, 1.0) | eq(x, 2.0), 0.0, select(negative, reflected, positive));
  return select(eq(x, -kInfinity), kInfinity, result);
}

/// Derivative `order` of pi * cot(pi * x), as a polynomial in that cotangent.
Reals cotangent_derivative(int64_t order) {
  Reals coefficients{0, pi};
  for (int64_t n = 0; n < order; ++n) {
    Reals next(coefficients.size() + 1, 0);
    for (size_t k = 1; k < coefficients.size(); ++k) {
      const double term = -pi * static_cast<double>(k) * coefficients[k];
      next[k - 1] += term;
      next[k + 1] += term;
    }
    coefficients = next;
  }
  return coefficients;
}

// The derivatives of the formulas in lgamma_body.
Value polygamma_body(Value x, int64_t order) {
  const auto n = static_cast<double>(order);
  const auto inverse_power = [&](Value base) { return order == 0 ? 1.0 / base : pow(base, -n - 1); };
  const Value negative = lt(x, 0.0);
  const Value z = select(negative, 1.0 - x, x);
  const Value far = z + kAsymptotic;
  Reals series;
  for (int64_t k = 1; k <= std::ssize(kBernoulli); ++k) {
    series.push_back(kBernoulli.at(k - 1) * factorial(2 * k + order - 1) /
                     (factorial(2 * k) * factorial(order)));
  }
  Value sum = inverse_power(far) * (polynomial(series, 1.0 / (far * far)) / far + 0.5);
  sum = order == 0 ? sum - log(far) : sum + pow(far, -n) / n;
  for (int k = kAsymptotic - 1; k >= 0; --k) sum = sum + inverse_power(z + k);
  const Value angle = angle_from_pole(x);
  Value cotangent = cos(angle) / sin(angle);
  if (order == 0) cotangent = select(eq(angle, 0.0), std::numeric_limits<double>::quiet_NaN(), cotangent);
  const Value reflected = sum * -factorial(order) - polynomial(cotangent_derivative(order), cotangent);
  return select(negative, reflected, sum * (order % 2 == 0 ? -factorial(order) : factorial(order)));
}

}  // namespace

const OpDef kAtan2{.name = "atan2",
                   .kind = OpKind::composite,
                   .operands = 2,
                   .infer = same_float,
                   .body = [](const Op&, const Values& in) { return Values{atan2_body(in[0], in[1])}; },
                   .jvp = atan2_jvp};

const OpDef kErfc{.name = "erfc",
                  .kind = OpKind::composite,
                  .infer = same_float,
                  .body = [](const Op&, const Values& in) { return Values{erfc_body(in[0])}; },
                  .jvp =
                      [](const Op& op, const Values& tangents) {
                        const Value x = op.operands[0];
                        return Values{tangents[0] * (exp(-(x * x)) * (-2 * inv_sqrtpi))};
                      }};

const OpDef kErfinv{.name = "erfinv",
                    .kind = OpKind::composite,
                    .infer = same_float,
                    .body = [](const Op&, const Values& in) { return Values{erfinv_body(in[0])}; },
                    .jvp =
                        [](const Op& op, const Values& tangents) {
                          return Values{tangents[0] * (exp(op.result() * op.result()) * (0.5 / inv_sqrtpi))};
                        }};

// The gamma functions compute in f64, because the recurrence cancels digits.
const OpDef kLgamma{
    .name = "lgamma",
    .kind = OpKind::composite,
    .infer = same_float,
    .body =
        [](const Op&, const Values& in) {
          return Values{convert(lgamma_body(convert(in[0], DType::f64)), in[0].dtype())};
        },
    .jvp = [](const Op& op,
              const Values& tangents) { return Values{tangents[0] * polygamma(op.operands[0], 0)}; }};

const OpDef kPolygamma{
    .name = "polygamma",
    .kind = OpKind::composite,
    .attributes = {{"order", AttributeKind::integer}},
    .infer =
        [](const Op& op) {
          expect(expect_size(op, "order", 0) <= kMaxOrder, op, "the order must be at most {}", kMaxOrder);
          return same_float(op);
        },
    .body =
        [](const Op& op, const Values& in) {
          const Value wide = polygamma_body(convert(in[0], DType::f64), op.attributes.integer("order"));
          return Values{convert(wide, in[0].dtype())};
        },
    .jvp =
        [](const Op& op, const Values& tangents) {
          return Values{tangents[0] * polygamma(op.operands[0], op.attributes.integer("order") + 1)};
        }};

Value signbit(Value x) { return lt(select(eq(x, 0.0), 1.0 / x, x), 0.0); }

}  // namespace gradplan::ir

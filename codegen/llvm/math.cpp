#include "codegen/llvm/math.h"

#include <llvm/IR/MDBuilder.h>

#include <cmath>
#include <limits>
#include <numbers>

#include "codegen/llvm/lanes.h"
#include "codegen/llvm/large_angles.h"
#include "codegen/llvm/math_coefficients.h"
#include "support/error.h"

namespace gradplan::codegen {
namespace math {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Format {
  int fraction_bits;
  int bias;
  double exp_underflow;   ///< exp is 0 from here down.
  double exp_overflow;    ///< exp is infinite from here up.
  double exp_negligible;  ///< From here down, exp adds nothing to 1.
  double erf_saturation;  ///< erf is 1 from here up.
  double large_angle;     ///< Up to here, three parts of pi / 2 reduce an angle accurately.

  /// From here to twice this, the floats are the integers, and the low bits count them.
  double unit_spacing() const { return std::ldexp(1.0, fraction_bits); }
};

Format format_of(Real x) {
  return x.is_f32() ? Format{23, 127, -104, 89, -20, 4, 0x1p16} : Format{52, 1023, -746, 710, -40, 6, 0x1p45};
}

const std::vector<double>& for_type_of(Real x, const Coefficients& lists) {
  return x.is_f32() ? lists.f32 : lists.f64;
}

/// The sum of coefficients[first + i * step] * x^i, by Horner's rule.
Real horner(const std::vector<double>& coefficients, size_t first, size_t step, Real x) {
  if (first + step >= coefficients.size()) return x.like(coefficients[first]);
  return fma(horner(coefficients, first + step, step, x), x, coefficients[first]);
}

Real polynomial(const Coefficients& lists, Real x) {
  const std::vector<double>& coefficients = for_type_of(x, lists);
  if (coefficients.size() < 7) return horner(coefficients, 0, 1, x);
  // One long chain would wait on latency, so the odd and even terms run side by side. The largest term comes
  // last.
  const Real square = x * x;
  const Real odd = horner(coefficients, 1, 2, square);
  const Real even = horner(coefficients, 2, 2, square);
  return fma(fma(even, x, odd), x, coefficients[0]);
}

/// An integer k, made without a conversion: AVX2 has none for 64 bits, and GPUs convert slowly.
struct Integer {
  Real value;
  Bits biased;  ///< Its low bits hold k + bias.
};

/// The integer nearest to x * factor, which must be well below the unit spacing.
Integer nearest_integer(Real x, double factor, int bias) {
  const double shift = 1.5 * format_of(x).unit_spacing() + bias;
  const Real shifted = fma(x, factor, shift);
  return {shifted - shift, shifted.bits()};
}

/// The power of two, of the type of `x`, whose exponent field is the low bits of `exponent`.
Real power_of_two(Real x, Bits exponent) { return x.from_bits(exponent << format_of(x).fraction_bits); }

/// x * 2^k, where k has twice the format's bias. Two factors reach the subnormals and infinity, with one
/// rounding.
Real scale_widely(Real x, const Integer& k) {
  const Bits half = k.biased >> 1;
  return x * power_of_two(x, half) * power_of_two(x, k.biased - half);
}

// Exponentials: x = k log(2) + r, so exp(x) = 2^k exp(r).

struct ExpReduction {
  Integer k;
  Real r;
};

ExpReduction reduce_exp(Real x, int bias) {
  const std::vector<double>& ln2 = for_type_of(x, kLn2);
  const Integer k = nearest_integer(x, std::numbers::log2e, bias);
  return {k, fma(k.value, -ln2[1], fma(k.value, -ln2[0], x))};
}

Real exp_near_zero(Real r) { return fma(fma(polynomial(kExp, r), r, 1), r, 1); }
Real expm1_near_zero(Real r) { return fma(r * r, polynomial(kExpm1, r), r); }

Real clamp_exponent(Real x) {
  return at_least(at_most(x, format_of(x).exp_overflow), format_of(x).exp_underflow);
}

Real exp(Real x) {
  const auto [k, r] = reduce_exp(clamp_exponent(x), 2 * format_of(x).bias);
  return scale_widely(exp_near_zero(r), k);
}

Real expm1(Real x) {
  const Format format = format_of(x);
  // Half the result comes first, because 2^k may overflow when the result does not.
  const auto [k, r] =
      reduce_exp(at_least(at_most(x, format.exp_overflow), format.exp_negligible), format.bias - 1);
  const Real half_scale = power_of_two(x, k.biased);
  const Real result = fma(half_scale, expm1_near_zero(r), half_scale - 0.5) * 2;
  // Halving would lose the last bit of a subnormal, and the sum the sign of a zero.
  return select(abs(x) < 0.25 / format.unit_spacing(), x, result);
}

Real tanh(Real x) {
  // tanh|x| = -e / (2 + e), where e = expm1(-2|x|) lies in [-1, 0].
  const Format format = format_of(x);
  const auto [k, r] = reduce_exp(at_least(abs(x) * -2, format.exp_negligible), format.bias);
  const Real scale = power_of_two(x, k.biased);
  const Real e = fma(scale, expm1_near_zero(r), scale - 1);
  return copysign(e / (e + 2), x);
}

Real logistic(Real x) {
  const Format format = format_of(x);
  const auto [k, r] = reduce_exp(at_least(-abs(x), format.exp_underflow), 2 * format.bias);
  const Real e = scale_widely(exp_near_zero(r), k);
  return select(x > 0, 1, e) / (e + 1);
}

Real erf(Real x) {
  const Format format = format_of(x);
  const Real size = at_most(abs(x), format.erf_saturation);
  const Real near = fma(size, polynomial(kErf, size * size), size);
  const auto [k, r] = reduce_exp(polynomial(kLogErfc, size - 1), format.bias);
  const Real far = fma(-power_of_two(x, k.biased), exp_near_zero(r), 1);
  return copysign(select(size < 1, near, far), x);
}

// Logarithms: x = 2^e m with sqrt(1/2) <= m < sqrt(2), so log(x) = e log(2) + log(m).

struct LogReduction {
  Real e;
  Real m;
};

/// The exponent field of 2^e, for a positive, normal x.
Bits log_exponent(Real x) {
  const Bits carry_at_sqrt2 = x.like(1).bits() - x.like(std::numbers::sqrt2 / 2).bits();
  return (x.bits() + carry_at_sqrt2) >> format_of(x).fraction_bits;
}

/// `exponent` less `bias`, as a value of the type of `bias`.
Real unbiased(Bits exponent, Real bias) {
  const Real spacing = bias.like(format_of(bias).unit_spacing());
  return bias.from_bits(exponent | spacing.bits()) - (spacing + bias);
}

/// For a positive, finite x.
LogReduction reduce_log(Real x) {
  const Format format = format_of(x);
  const Mask subnormal = x < std::ldexp(1.0, 1 - format.bias);
  const Real normal = select(subnormal, x * format.unit_spacing(), x);
  const Bits exponent = log_exponent(normal);
  const Real e = unbiased(exponent, x.like(format.bias));
  return {select(subnormal, e - format.fraction_bits, e),
          x.from_bits(normal.bits() - (exponent << format.fraction_bits) + x.like(1).bits())};
}

/// e log(2) + log(1 + f)
Real log_from_parts(Real e, Real f) { return fma(e, std::numbers::ln2, fma(polynomial(kLog, f) * f, f, f)); }

/// `result` where x is positive and finite, and the logarithm of x elsewhere.
Real with_log_special_cases(Real x, Real result) {
  return select(x < 0, kNan, select(equal(x, 0), -kInfinity, select(x < kInfinity, result, x)));
}

Real log(Real x) {
  const auto [e, m] = reduce_log(x);
  return with_log_special_cases(x, log_from_parts(e, m - 1));
}

Real log1p(Real x) {
  // The rounded 1 + x only chooses e. Then f = (1 + x) / 2^e - 1 comes from x itself.
  const Format format = format_of(x);
  const Real sum = x + 1;
  const Bits exponent = log_exponent(sum);
  // 2^-e may be subnormal, so its bits are those of 2^(2 - e).
  const Real scale =
      x.from_bits(x.like(4).bits() + x.like(1).bits() - (exponent << format.fraction_bits)) * 0.25;
  const Real result = log_from_parts(unbiased(exponent, x.like(format.bias)), fma(x, scale, scale - 1));
  return select(equal(x, 0), x, with_log_special_cases(sum, result));
}

/// `usual`, but reduced with care in the lanes where x is large. That work is skipped if there are none.
Angle with_large_angles(Real x, const Angle& usual) {
  llvm::IRBuilderBase& builder = *x.builder;
  const Mask is_large = abs(x) > format_of(x).large_angle;
  llvm::BasicBlock* before = builder.GetInsertBlock();
  auto* rare = llvm::BasicBlock::Create(builder.getContext(), "large_angle", before->getParent());
  auto* after = llvm::BasicBlock::Create(builder.getContext(), "", before->getParent());
  builder.CreateCondBr(x.type()->isVectorTy() ? builder.CreateOrReduce(is_large.value) : is_large.value, rare,
                       after, llvm::MDBuilder(builder.getContext()).createUnlikelyBranchWeights());
  builder.SetInsertPoint(rare);
  const Angle large = reduce_large_angle(x);
  const Real quarter_turns = select(is_large, large.quarter_turns, usual.quarter_turns);
  const Real remainder = select(is_large, large.remainder, usual.remainder);
  builder.CreateBr(after);
  builder.SetInsertPoint(after);
  const auto join = [&](Real from_before, Real from_rare) {
    llvm::PHINode* joined = builder.CreatePHI(x.type(), 2);
    joined->addIncoming(from_before.value, before);
    joined->addIncoming(from_rare.value, rare);
    return x.with(joined);
  };
  return {join(usual.quarter_turns, quarter_turns), join(usual.remainder, remainder)};
}

/// sin(x + quarter_turns * pi / 2)
Real shifted_sine(Real x, int quarter_turns) {
  // x = k pi / 2 + r
  Angle usual{nearest_integer(x, 2 * std::numbers::inv_pi, 0).value, x};
  for (const double part : for_type_of(x, kHalfPi))
    usual.remainder = fma(usual.quarter_turns, -part, usual.remainder);
  const auto [whole, r] = with_large_angles(x, usual);
  const Integer k = nearest_integer(whole, 1, quarter_turns);
  const Real z = r * r;
  const Real result =
      select(has_bit(k.biased, 0), fma(polynomial(kCos, z), z, 1), fma(polynomial(kSin, z), z * r, r));
  return select(has_bit(k.biased, 1), -result, result);
}

Real sin(Real x) { return select(equal(x, 0), x, shifted_sine(x, 0)); }
Real cos(Real x) { return shifted_sine(x, 1); }

// Powers: x^y = exp(y log(x)). The exponential turns an absolute error into a relative one, so the logarithm
// needs ten more bits than the result. Floats get them from f64, and doubles from pairs of doubles.

/// high + low, where low is no more than a few units in the last place of high.
struct Pair {
  Real high;
  Real low;
};

Pair pair_of(Real x) { return {x, x.like(0)}; }
Pair pair_like(Real x, const Coefficients& parts) { return {x.like(parts.f64[0]), x.like(parts.f64[1])}; }

/// Needs |a| >= |b|, or a = 0.
Pair operator+(Pair a, Pair b) {
  const Real high = a.high + b.high;
  return {high, (a.high - high) + b.high + (a.low + b.low)};
}

Pair operator*(Pair a, Pair b) {
  const Real high = a.high * b.high;
  return {high, fma(a.low, b.high, fma(a.high, b.low, fma(a.high, b.high, -high)))};
}

Pair precise_log(Real x) {
  // log(m) = 2 atanh(s), where s = (m - 1) / (m + 1).
  const auto [e, m] = reduce_log(x);
  const Real numerator = m - 1;
  const Pair denominator = pair_of(x.like(2)) + pair_of(numerator);
  const Real quotient = numerator / denominator.high;
  const Real remainder = fma(-quotient, denominator.low, fma(-quotient, denominator.high, numerator));
  const Pair s{quotient, remainder / denominator.high};
  const Pair z = s * s;
  const Real rounded_z = z.high + z.low;
  const Pair series = pair_like(x, kTwoThirds) + pair_of(rounded_z * polynomial(kAtanh, rounded_z));
  const Pair result = pair_of(e) * pair_like(x, kLn2) + s * (pair_of(x.like(2)) + z * series);
  return {with_log_special_cases(x, result.high), result.low};
}

/// The error before the last rounding is small enough for 3^2 to be exactly 9.
Real precise_exp(Pair x) {
  const Real high = clamp_exponent(x.high);
  const Integer k = nearest_integer(high, std::numbers::log2e, 2 * format_of(high).bias);
  const Real r = fma(k.value, -kLn2.f64[0], high);  // Exact.
  // Where the clamp acted, the low part may be large, or NaN.
  const Real tail = fma(k.value, -kLn2.f64[1], select(equal(high, x.high), x.low, r.like(0)));
  const Pair linear = pair_of(r.like(1)) + pair_of(r);
  const Real rest = fma(r * r, polynomial(kExpm1, r), linear.low);
  return scale_widely(linear.high + fma(tail, linear.high + rest, rest), k);
}

Real pow(Real x, Real y) {
  const Real base = abs(x);
  const Real size =
      x.is_f32() ? x.like(exp(log(base.to_f64()) * y)) : precise_exp(precise_log(base) * pair_of(y));
  const Mask integer = equal(floor(y), y);
  const Mask odd = integer & !equal(floor(y * 0.5) * 2, y);
  const Mask complex = (x < 0) & (x > -kInfinity) & !integer;
  const Mask one = equal(y, 0) | equal(x, 1) | (equal(x, -1) & equal(abs(y), kInfinity));
  return select(one, 1, select(complex, kNan, select(odd, copysign(size, x), size)));
}

template <class... Reals, class... Values>
llvm::Value* emit(llvm::IRBuilderBase& builder, Real (*function)(Reals...), llvm::Value* x,
                  Values*... others) {
  const llvm::Type* element = x->getType()->getScalarType();
  internal_check(
      (element->isFloatTy() || element->isDoubleTy()) && ((others->getType() == x->getType()) && ...),
      "math functions take operands of one type, f32 or f64");
  // The algorithms depend on each rounding that they spell out.
  const llvm::IRBuilderBase::FastMathFlagGuard guard(builder);
  builder.clearFastMathFlags();
  return function(Real{{&builder, x}}, Real{{&builder, others}}...).value;
}

}  // namespace
}  // namespace math

using llvm::IRBuilderBase;
using llvm::Value;

Value* emit_exp(IRBuilderBase& builder, Value* x) { return math::emit(builder, math::exp, x); }
Value* emit_expm1(IRBuilderBase& builder, Value* x) { return math::emit(builder, math::expm1, x); }
Value* emit_log(IRBuilderBase& builder, Value* x) { return math::emit(builder, math::log, x); }
Value* emit_log1p(IRBuilderBase& builder, Value* x) { return math::emit(builder, math::log1p, x); }
Value* emit_tanh(IRBuilderBase& builder, Value* x) { return math::emit(builder, math::tanh, x); }
Value* emit_logistic(IRBuilderBase& builder, Value* x) { return math::emit(builder, math::logistic, x); }
Value* emit_erf(IRBuilderBase& builder, Value* x) { return math::emit(builder, math::erf, x); }
Value* emit_sin(IRBuilderBase& builder, Value* x) { return math::emit(builder, math::sin, x); }
Value* emit_cos(IRBuilderBase& builder, Value* x) { return math::emit(builder, math::cos, x); }
Value* emit_pow(IRBuilderBase& builder, Value* x, Value* y) { return math::emit(builder, math::pow, x, y); }

}  // namespace gradplan::codegen

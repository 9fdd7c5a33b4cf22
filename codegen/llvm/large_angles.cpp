// x is multiplied by 2 / pi piece by piece. Each product is exact, and loses its whole turns before it is
// added, so only the bits of 2 / pi that matter for the fraction take up room in the sum.

#include "codegen/llvm/large_angles.h"

#include <cmath>
#include <vector>

#include "codegen/llvm/math_coefficients.h"

namespace gradplan::codegen::math {
namespace {

// The bits in each piece of kTwoOverPi. With the 24 of a float, those for f32 fit a double.
constexpr int kFloatPieceBits = 28;
constexpr int kDoublePieceBits = 48;
/// No double is within 2^-62 of a multiple of pi / 2, and these pieces leave 55 more bits than that.
constexpr int kDoublePieces = 5;

Real nearest(Real x) { return x.with(x.builder->CreateUnaryIntrinsic(llvm::Intrinsic::roundeven, x.value)); }
Real without_whole_turns(Real quarter_turns) { return fma(nearest(quarter_turns * 0.25), -4, quarter_turns); }

/// The rounded sum and its error.
std::pair<Real, Real> exact_sum(Real a, Real b) {
  const Real sum = a + b;
  const Real from_b = sum - a;
  return {sum, (a - (sum - from_b)) + (b - from_b)};
}

Angle reduce_float(Real x) {
  const Real wide = x.to_f64();
  Real whole = wide.like(0);
  Real fraction = whole;
  int shift = 0;
  for (const double piece : kTwoOverPi.for_f32) {
    shift -= kFloatPieceBits;
    const Real sum = fraction + without_whole_turns(wide * std::ldexp(piece, shift));
    whole = whole + nearest(sum);
    fraction = sum - nearest(sum);
  }
  return {x.like(whole), x.like(fraction * kHalfPi.f64[0])};
}

/// Drops the first pieces, which give x only whole turns, and scales x down to match. Each lane has its own
/// count, so this shifts the list by each power of two in turn.
std::vector<Real> pieces_that_matter(Real& x) {
  std::vector<Real> pieces;
  pieces.reserve(kTwoOverPi.for_f64.size());
  for (const double piece : kTwoOverPi.for_f64) pieces.push_back(x.like(piece));
  for (int count = 16; count > 0; count /= 2) {
    const Mask skips = abs(x) > std::ldexp(1.0, 54 + count * kDoublePieceBits);
    x = select(skips, x * std::ldexp(1.0, -count * kDoublePieceBits), x);
    for (size_t i = 0; i + count < pieces.size(); ++i)
      pieces[i] = select(skips, pieces[i + count], pieces[i]);
    pieces.erase(pieces.begin() + count - 1 + kDoublePieces, pieces.end());
  }
  return pieces;
}

Angle reduce_double(Real x) {
  Real whole = x.like(0);
  Real high = whole;
  Real low = whole;
  for (const Real piece : pieces_that_matter(x)) {
    x = x * std::ldexp(1.0, -kDoublePieceBits);
    const Real product = x * piece;
    for (const Real term : {product, fma(x, piece, -product)}) {
      const auto [sum, error] = exact_sum(high, without_whole_turns(term));
      whole = whole + nearest(sum);
      std::tie(high, low) = exact_sum(sum - nearest(sum), error + low);
    }
  }
  return {whole, fma(high, kHalfPi.f64[0], fma(low, kHalfPi.f64[0], high * kHalfPi.f64[1]))};
}

}  // namespace

Angle reduce_large_angle(Real x) { return x.is_f32() ? reduce_float(x) : reduce_double(x); }

}  // namespace gradplan::codegen::math

#include "codegen/llvm/division.h"

#include <limits>

#include "codegen/llvm/lanes.h"
#include "codegen/llvm/tile_emitter.h"

namespace gradplan::codegen {

using llvm::Value;

IntegerDivision emit_division(llvm::IRBuilderBase& builder, Value* x, Value* y, bool is_signed) {
  llvm::Type* type = x->getType();
  // Dividing by 0 or -1 could trap, and multiplying by them gives the quotient.
  Value* special = builder.CreateIsNull(y);
  if (is_signed) special = builder.CreateOr(special, builder.CreateIsNull(builder.CreateNot(y)));
  Value* divisor = builder.CreateSelect(special, llvm::ConstantInt::get(type, 1), y);
  Value* quotient = is_signed ? builder.CreateSDiv(x, divisor) : builder.CreateUDiv(x, divisor);
  Value* remainder = builder.CreateSub(x, builder.CreateMul(quotient, divisor));
  if (is_signed) {
    Value* signs_differ = builder.CreateIsNeg(builder.CreateXor(x, y));
    Value* rounded_up = builder.CreateAnd(signs_differ, builder.CreateIsNotNull(remainder));
    quotient = builder.CreateSub(quotient, builder.CreateZExt(rounded_up, type));
  }
  return {builder.CreateSelect(special, builder.CreateMul(x, y), quotient), remainder};
}

// Each step takes a whole multiple of y from the rest. That multiple is within one unit in its last place of
// the quotient, so the difference is representable and the fused operation does not round.
Value* emit_fmod(llvm::IRBuilderBase& builder, Value* x, Value* y) {
  using math::Real;
  const Real dividend{{&builder, x}};
  const Real modulus = abs(dividend.with(y));
  const Variable rest(builder, abs(dividend).value);
  const auto is_unfinished = [&](Real r) {
    return math::Mask{{&builder, builder.CreateFCmpOGE(abs(r).value, modulus.value)}};
  };
  emit_repeat(builder, [&] {
    const Real r = dividend.with(rest.get());
    // Two such scalings keep any quotient finite.
    Real divisor = modulus;
    for (int i = 0; i < 2; ++i) {
      const Real scaled = divisor * (dividend.is_f32() ? 0x1p100 : 0x1p800);
      divisor = select(abs(r) > scaled, scaled, divisor);
    }
    const Real multiple = copysign(floor(abs(r) / divisor), r);
    const Real next = select(is_unfinished(r), fma(-multiple, divisor, r), r);
    rest.set(next.value);
    Value* again = is_unfinished(next).value;
    return again->getType()->isVectorTy() ? builder.CreateOrReduce(again) : again;
  });
  const Real r = dividend.with(rest.get());
  const Real remainder = copysign(select(r < 0.0, r + modulus, r), dividend);
  return select(!equal(modulus, modulus), std::numeric_limits<double>::quiet_NaN(), remainder).value;
}

}  // namespace gradplan::codegen

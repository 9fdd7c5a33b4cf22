#pragma once

#include <llvm/IR/IRBuilder.h>

#include <cstdint>

// Operators that emit LLVM instructions, so that numerical code reads as its formulas. Each value is a scalar
// or a vector, and a C++ number beside it is repeated in every lane.
//
// C++ leaves the order of a call's arguments open, so the order of the instructions may depend on the
// compiler that built gradplan. The values do not.
namespace gradplan::codegen::math {

struct Lanes {
  llvm::IRBuilderBase* builder;
  llvm::Value* value;

  llvm::Type* type() const { return value->getType(); }
};

/// Lanes of i1.
struct Mask : Lanes {};

/// Unsigned integers, as wide as the floats that they came from.
struct Bits : Lanes {
  Bits with(llvm::Value* other) const { return {{builder, other}}; }
};

/// Floats or doubles.
struct Real : Lanes {
  bool is_f32() const { return type()->getScalarType()->isFloatTy(); }
  Real with(llvm::Value* other) const { return {{builder, other}}; }
  /// These two convert either kind of operand to this value's type.
  Real like(double number) const { return with(llvm::ConstantFP::get(type(), number)); }
  Real like(Real other) const { return with(builder->CreateFPCast(other.value, type())); }

  Real to_f64() const {
    return with(builder->CreateFPCast(value, type()->getWithNewType(builder->getDoubleTy())));
  }
  Bits bits() const {
    llvm::Type* integer = builder->getIntNTy(type()->getScalarSizeInBits());
    return {{builder, builder->CreateBitCast(value, type()->getWithNewType(integer))}};
  }
  /// The value of this type that has the given bits.
  Real from_bits(Bits pattern) const { return with(builder->CreateBitCast(pattern.value, type())); }
};

/// A Real or a number.
template <class T>
concept Operand = requires(Real real, T operand) { real.like(operand); };

inline Real operator-(Real a) { return a.with(a.builder->CreateFNeg(a.value)); }
Real operator+(Real a, Operand auto b) { return a.with(a.builder->CreateFAdd(a.value, a.like(b).value)); }
Real operator-(Real a, Operand auto b) { return a.with(a.builder->CreateFSub(a.value, a.like(b).value)); }
Real operator*(Real a, Operand auto b) { return a.with(a.builder->CreateFMul(a.value, a.like(b).value)); }
Real operator/(Real a, Operand auto b) { return a.with(a.builder->CreateFDiv(a.value, a.like(b).value)); }

/// a * b + c, rounded once.
Real fma(Real a, Operand auto b, Operand auto c) {
  return a.with(a.builder->CreateFMA(a.value, a.like(b).value, a.like(c).value));
}
inline Real abs(Real a) { return a.with(a.builder->CreateUnaryIntrinsic(llvm::Intrinsic::fabs, a.value)); }
inline Real floor(Real a) { return a.with(a.builder->CreateUnaryIntrinsic(llvm::Intrinsic::floor, a.value)); }
inline Real copysign(Real a, Real sign) { return a.with(a.builder->CreateCopySign(a.value, sign.value)); }

// As in C++, all are false for NaN.
Mask operator<(Real a, Operand auto b) {
  return {{a.builder, a.builder->CreateFCmpOLT(a.value, a.like(b).value)}};
}
Mask operator>(Real a, Operand auto b) {
  return {{a.builder, a.builder->CreateFCmpOGT(a.value, a.like(b).value)}};
}
Mask equal(Real a, Operand auto b) {
  return {{a.builder, a.builder->CreateFCmpOEQ(a.value, a.like(b).value)}};
}

inline Mask operator!(Mask a) { return {{a.builder, a.builder->CreateNot(a.value)}}; }
inline Mask operator&(Mask a, Mask b) { return {{a.builder, a.builder->CreateAnd(a.value, b.value)}}; }
inline Mask operator|(Mask a, Mask b) { return {{a.builder, a.builder->CreateOr(a.value, b.value)}}; }

Real select(Mask mask, Operand auto chosen, Real otherwise) {
  return otherwise.with(
      mask.builder->CreateSelect(mask.value, otherwise.like(chosen).value, otherwise.value));
}

// These keep NaN, and are one instruction each on x86.
inline Real at_most(Real a, double limit) { return select(a > limit, limit, a); }
inline Real at_least(Real a, double limit) { return select(a < limit, limit, a); }

inline Bits operator+(Bits a, Bits b) { return a.with(a.builder->CreateAdd(a.value, b.value)); }
inline Bits operator-(Bits a, Bits b) { return a.with(a.builder->CreateSub(a.value, b.value)); }
inline Bits operator|(Bits a, Bits b) { return a.with(a.builder->CreateOr(a.value, b.value)); }
inline Bits operator<<(Bits a, int count) { return a.with(a.builder->CreateShl(a.value, count)); }
inline Bits operator>>(Bits a, int count) { return a.with(a.builder->CreateLShr(a.value, count)); }
inline Mask has_bit(Bits a, int bit) {
  return {{a.builder, a.builder->CreateIsNotNull(a.builder->CreateAnd(a.value, uint64_t{1} << bit))}};
}

}  // namespace gradplan::codegen::math

#pragma once

#include <optional>
#include <string>
#include <utility>

#include "ir/builder.h"

/// Every kind of op, and a function that builds each. docs/ir.md gives their meaning. Nothing here
/// broadcasts or promotes: operands must agree exactly. Axes count from 0, and lists of them ascend.
namespace gradplan::ir {

// ops/boundary.cpp
extern const OpDef kInput, kRead, kWrite, kOutput, kCheck, kReport, kConstant, kIota;
extern const OpDef kGrad, kStopGradient, kFused, kYield;

Value input(Builder& builder, const std::string& name, const TensorType& type);
/// The state's value at the start of the call.
Value read(Builder& builder, const StateVariable& variable);
/// Sets the state's value for the next call.
void write(const std::string& state, Value value);
void output(const std::string& name, Value value);
/// Fails the call unless each element is in [0, limit) or in `ignored`. `subject` names one in the message.
void check(Value integers, int64_t limit, const Ints& ignored, const std::string& subject);
/// A tensor whose elements all equal `value`.
Value constant(Builder& builder, const TensorType& type, Scalar value);
Value constant(Builder& builder, const TensorType& type, double value);
Value full_like(Value like, double value);
/// The element of a `constant`, or nothing for any other value.
std::optional<Scalar> constant_value(Value value);
Value iota(Builder& builder, const TensorType& type, int64_t axis);
/// For each of `inputs`, the gradient of sum(outputs * cotangents).
Values grad(const Values& outputs, const Values& inputs, const Values& cotangents);
Value stop_gradient(Value x);

// ops/elementwise.cpp
extern const OpDef kNeg, kAbs, kSign, kFloor, kSqrt, kRsqrt, kExp, kExpm1, kLog, kLog1p, kTanh, kLogistic;
extern const OpDef kErf, kSin, kCos, kAdd, kSub, kMul, kDiv, kPow, kMaximum, kMinimum, kEq, kNe, kLt, kLe;
extern const OpDef kNot, kAnd, kOr, kXor, kShiftLeft, kShiftRight, kSelect, kConvert;

/// Builds an op that has operands and one result.
Value apply(const OpDef& def, const Values& operands, Attributes attributes = {},
            std::optional<TensorType> type = std::nullopt);

/// An operand of an elementwise op: a value, or a number that takes the type of the value beside it.
struct Operand {
  Operand(Value v) : value(v) {}
  Operand(double n) : number(n) {}
  Value like(Value other) const { return value ? value : full_like(other, number); }

  Value value;
  double number = 0;
};

Value binary(const OpDef& def, const Operand& x, const Operand& y);
inline Value operator-(Value x) { return apply(kNeg, {x}); }
inline Value operator+(const Operand& x, const Operand& y) { return binary(kAdd, x, y); }
inline Value operator-(const Operand& x, const Operand& y) { return binary(kSub, x, y); }
inline Value operator*(const Operand& x, const Operand& y) { return binary(kMul, x, y); }
inline Value operator/(const Operand& x, const Operand& y) { return binary(kDiv, x, y); }
inline Value operator~(Value x) { return apply(kNot, {x}); }
inline Value operator&(const Operand& x, const Operand& y) { return binary(kAnd, x, y); }
inline Value operator|(const Operand& x, const Operand& y) { return binary(kOr, x, y); }
inline Value operator^(const Operand& x, const Operand& y) { return binary(kXor, x, y); }
inline Value abs(Value x) { return apply(kAbs, {x}); }
inline Value sign(Value x) { return apply(kSign, {x}); }
inline Value floor(Value x) { return apply(kFloor, {x}); }
inline Value sqrt(Value x) { return apply(kSqrt, {x}); }
inline Value rsqrt(Value x) { return apply(kRsqrt, {x}); }
inline Value exp(Value x) { return apply(kExp, {x}); }
inline Value expm1(Value x) { return apply(kExpm1, {x}); }
inline Value log(Value x) { return apply(kLog, {x}); }
inline Value log1p(Value x) { return apply(kLog1p, {x}); }
inline Value tanh(Value x) { return apply(kTanh, {x}); }
inline Value logistic(Value x) { return apply(kLogistic, {x}); }
inline Value erf(Value x) { return apply(kErf, {x}); }
inline Value sin(Value x) { return apply(kSin, {x}); }
inline Value cos(Value x) { return apply(kCos, {x}); }
inline Value pow(const Operand& x, const Operand& y) { return binary(kPow, x, y); }
inline Value maximum(const Operand& x, const Operand& y) { return binary(kMaximum, x, y); }
inline Value minimum(const Operand& x, const Operand& y) { return binary(kMinimum, x, y); }
inline Value eq(const Operand& x, const Operand& y) { return binary(kEq, x, y); }
inline Value ne(const Operand& x, const Operand& y) { return binary(kNe, x, y); }
inline Value lt(const Operand& x, const Operand& y) { return binary(kLt, x, y); }
inline Value le(const Operand& x, const Operand& y) { return binary(kLe, x, y); }
inline Value gt(const Operand& x, const Operand& y) { return binary(kLt, y, x); }
inline Value ge(const Operand& x, const Operand& y) { return binary(kLe, y, x); }
/// At least one of the two choices is a value.
Value select(Value condition, const Operand& if_true, const Operand& if_false);
Value convert(Value x, DType dtype);

// ops/movement.cpp. These return `x` itself if they would change nothing.
extern const OpDef kBroadcast, kReshape, kTranspose, kSlice, kPad, kConcat;

/// Axis i of `x` becomes axis `axes[i]` of the result, with the same size.
Value broadcast(Value x, const Shape& shape, const Ints& axes);
/// Undoes a reduction's change of shape: `x` has the axes of `shape` other than `reduced`.
Value spread(Value x, const Shape& shape, const Ints& reduced);
Value reshape(Value x, const Shape& shape);
/// Axis i of the result is axis `permutation[i]` of `x`.
Value transpose(Value x, const Ints& permutation);
Value slice(Value x, const Ints& start, const Ints& stop, const Ints& step);
Value slice_axis(Value x, int64_t axis, int64_t start, int64_t stop, int64_t step = 1);
/// Puts `value` before, after and between the elements of each axis.
Value pad(Value x, const Ints& low, const Ints& high, const Ints& interior, double value = 0);
Value concat(const Values& parts, int64_t axis);

// ops/reduction.cpp. The reduced axes are dropped.
extern const OpDef kReduceSum, kReduceMax, kReduceMin, kArgmax, kVectorNorm;

/// The elementwise op with which an op of kind `reduction` or `contraction` combines its terms.
const OpDef& combiner_of(const OpDef& reduction);
/// The number that `combiner` leaves others unchanged with, as make_scalar() takes it.
double identity_of(const OpDef& combiner, DType dtype);

Value reduce_sum(Value x, const Ints& axes);
/// The gradient is shared evenly among ties, as in torch.amax.
Value reduce_max(Value x, const Ints& axes);
Value reduce_min(Value x, const Ints& axes);
Value mean(Value x, const Ints& axes);
/// The i64 position of the first largest element, or of the first NaN.
Value argmax(Value x, int64_t axis);
/// The 2-norm, whose derivative at zero is zero.
Value vector_norm(Value x, const Ints& axes);

// ops/dot.cpp
extern const OpDef kDot;

/// The letters that name the axes of a `dot`'s operands and result.
struct DotEquation {
  std::string lhs;
  std::string rhs;
  std::string result;
};
DotEquation dot_equation(const Op& op);
/// An einsum of two operands, such as "bi,oi->bo". Each letter is in at least two of the three lists.
Value dot(Value lhs, Value rhs, const std::string& equation);

// ops/convolution.cpp
extern const OpDef kConv, kConvInputGrad, kConvWeightGrad;

/// Output position o and tap k meet input position o * stride + k * dilation - padding, which reads as zero
/// outside the input. The lists have one entry for each spatial axis.
struct ConvGeometry {
  Ints stride;
  Ints dilation;
  Ints padding;
  int64_t groups = 1;
};
ConvGeometry conv_geometry(const Op& op);
/// x is [batch, in, spatial...], weight is [out, in / groups, taps...], and y is [batch, out, spatial...].
Value conv(Value x, Value weight, const ConvGeometry& geometry, const Shape& y_shape);
Value conv_input_grad(Value dy, Value weight, const ConvGeometry& geometry, const Shape& x_shape);
Value conv_weight_grad(Value x, Value dy, const ConvGeometry& geometry, const Shape& weight_shape);

// ops/sliding.cpp
extern const OpDef kWindow, kWindowSum, kResample;

/// Every whole window along `axis`. That axis then counts windows, and a new last axis counts their taps.
Value window(Value x, int64_t axis, int64_t size, int64_t stride, int64_t dilation = 1);

/// A sparse matrix by rows: row i has the entries from starts[i] to starts[i + 1].
struct ResampleTable {
  Ints starts;
  Ints indices;
  Reals weights;
};
/// Position i along `axis` is the sum of x[indices[e]] * weights[e] over the entries e of row i.
Value resample(Value x, int64_t axis, const ResampleTable& table);

// ops/pooling.cpp
extern const OpDef kMaxPool;

/// The largest element of each window over the last size.size() axes. The gradient goes to the first one.
/// There is no padding: pad with -inf first.
Value max_pool(Value x, const Ints& size, const Ints& stride, const Ints& dilation);

// ops/activations.cpp
extern const OpDef kRelu, kSoftplus, kSoftmax, kLogSoftmax, kCrossEntropy;

Value relu(Value x);
/// log(1 + exp(x))
Value softplus(Value x);
Value softmax(Value x, int64_t axis);
Value log_softmax(Value x, int64_t axis);
/// The loss of each example. `labels` are integers with the shape of `logits` less `axis`. One that names no
/// class has a loss of zero: rejecting it is the job of `check`.
Value cross_entropy(Value logits, Value labels, int64_t axis);

// ops/normalization.cpp
extern const OpDef kMoments, kNormalize;

struct Moments {
  Value mean;
  Value variance;  ///< Biased.
};
Moments moments(Value x, const Ints& axes);
/// (x - mean) / sqrt(variance + epsilon)
Value normalize(Value x, const Ints& axes, double epsilon);

// ops/random.cpp
extern const OpDef kRandom;

/// f32 numbers uniform in [0, 1): a pure function of the i64 scalars `seed` and `counter`, of `stream`, which
/// tells the draws of one call apart, and of the element's position.
Value random(Value seed, Value counter, int64_t stream, const Shape& shape);

}  // namespace gradplan::ir

#include <cmath>

#include "ir/axes.h"
#include "ir/ops.h"
#include "passes/simplify/rules.h"

namespace gradplan::passes {
namespace {

using namespace ir;

/// The interpreter computes in f64, but a folded f32 constant must overflow where the target would.
Scalar rounded(DType dtype, Scalar value) {
  if (dtype != DType::f64) value.real = static_cast<float>(value.real);
  return value;
}

Value fold_constants(const Op& op) {
  // These round, which the interpreter does not.
  if (op.is(kConvert) && (is_narrow(op.type().dtype) || is_narrow(op.operands[0].dtype())) &&
      !is_constant(op.operands[0], 0) && !is_constant(op.operands[0], 1))
    return {};
  std::vector<Tensor> operands;
  for (const Value operand : op.operands) {
    const std::optional<Scalar> value = constant_value(operand);
    if (!value) return {};
    operands.emplace_back(TensorType{operand.dtype(), {}}, rounded(operand.dtype(), *value));
  }
  std::vector<const Tensor*> pointers;
  pointers.reserve(operands.size());
  for (const Tensor& operand : operands) pointers.push_back(&operand);
  const Op on_scalars{.def = op.def, .results = {{.type = {op.type().dtype, {}}}}};
  const Scalar result = op.def->evaluate(on_scalars, pointers).elements[0];
  return constant(op.result().builder(), op.type(), rounded(op.type().dtype, result));
}

/// f(broadcast a, broadcast b) is broadcast f(a, b), on the axes that either varies along.
Value compute_before_broadcast(const Op& op) {
  Ints varying;
  for (const Value operand : op.operands) {
    if (operand.is(kConstant)) continue;
    if (!operand.is(kBroadcast)) return {};
    for (const int64_t axis : operand.op().attributes.ints("axes")) {
      if (!contains(varying, axis)) varying.push_back(axis);
    }
  }
  if (std::ssize(varying) == op.type().rank()) return {};
  std::ranges::sort(varying);
  const Shape shape = pick(op.type().shape, varying);
  Values operands;
  for (const Value operand : op.operands) {
    if (const std::optional<Scalar> value = constant_value(operand)) {
      operands.push_back(constant(operand.builder(), {operand.dtype(), shape}, *value));
      continue;
    }
    Ints axes = operand.op().attributes.ints("axes");
    for (int64_t& axis : axes) axis = position_of(varying, axis);
    operands.push_back(broadcast(operand.op().operands[0], shape, axes));
  }
  const auto type = op.def->declares_type ? std::optional(TensorType{op.type().dtype, shape}) : std::nullopt;
  return broadcast(apply(*op.def, operands, {}, type), op.type().shape, varying);
}

/// Whether x + value is x for every x. For floats that takes -0.0, since -0.0 + 0.0 is 0.0.
bool adds_nothing(Value value, bool subtracted) {
  if (!is_constant(value, 0)) return false;
  return !is_float(value.dtype()) || std::signbit(constant_value(value)->real) != subtracted;
}

Value inner(Value value) { return value.op().operands[0]; }

/// Rules for a commutative op, which is tried with its operands both ways round.
Value simplify_commutative(const Op& op, Value x, Value y) {
  if (op.is(kAdd) && adds_nothing(y, false)) return x;
  if (op.is(kAdd) && y.is(kNeg)) return x - inner(y);
  if (op.is(kMul) && is_constant(y, 1)) return x;
  if (op.is(kMul) && is_constant(y, -1)) return -x;
  if (op.is(kMul) && is_constant(y, 0) && is_integer(y.dtype())) return y;  // Not for floats: inf * 0 is NaN.
  if (op.is(kMul) && x.is(kNeg)) return -(inner(x) * y);  // The sign moves out to where a sum absorbs it.
  if ((op.is(kOr) || op.is(kXor)) && is_constant(y, 0)) return x;
  if (op.is(kAnd) && is_constant(y, 0)) return y;
  if (op.is(kAnd) && is_constant(y, 1) && y.dtype() == DType::boolean) return x;
  return {};
}

bool holds_every_value_of(DType wide, DType narrow) {
  return narrow == DType::boolean || narrow == DType::u8 || (narrow == DType::i32 && wide == DType::i64) ||
         (wide == DType::f64 && narrow != DType::i64) || (wide == DType::f32 && is_narrow(narrow));
}

Value simplify_algebra(const Op& op) {
  const Value x = op.operands.front();
  const Value y = op.operands.back();
  if (op.is(kNeg) && x.is(kNeg)) return inner(x);
  if (op.is(kNot) && x.is(kNot)) return inner(x);
  if (op.is(kSub) && adds_nothing(y, true)) return x;
  if (op.is(kSub) && y.is(kNeg)) return x + inner(y);
  if (op.is(kDiv) && is_constant(y, 1)) return x;
  if (op.is(kDiv) && x.is(kNeg)) return -(inner(x) / y);
  if (op.is(kPow) && is_constant(y, 0)) return full_like(x, 1);
  if (op.is(kPow) && is_constant(y, 1)) return x;
  if (op.is(kPow) && is_constant(y, 2)) return x * x;
  if (op.is(kSelect) && x.is(kConstant)) return op.operands[is_constant(x, 1) ? 1 : 2];
  if (op.is(kSelect) && op.operands[1] == y) return y;
  if (op.is(kSelect) && x.is(kNot)) return select(inner(x), y, op.operands[1]);
  if (op.is(kConvert) && x.dtype() == op.type().dtype) return x;
  // Going there and back rounds a narrow float that was computed.
  if (op.is(kConvert) && x.is(kConvert) && is_narrow(op.type().dtype) &&
      inner(x).dtype() == op.type().dtype && !inner(x).is(kConvert) && !inner(x).is(kInput) &&
      !inner(x).is(kRead))
    return {};
  if (op.is(kConvert) && x.is(kConvert) && x.dtype() != DType::boolean &&
      holds_every_value_of(x.dtype(), inner(x).dtype())) {
    return convert(inner(x), op.type().dtype);
  }
  if (op.operands.size() != 2) return {};
  const Value forwards = simplify_commutative(op, x, y);
  return forwards ? forwards : simplify_commutative(op, y, x);
}

}  // namespace

bool is_constant(Value value, double number) {
  const std::optional<Scalar> element = constant_value(value);
  return element &&
         (is_float(value.dtype()) ? element->real : static_cast<double>(element->integer)) == number;
}

Value simplify_elementwise(const Op& op) {
  for (const auto rule : {fold_constants, compute_before_broadcast, simplify_algebra}) {
    if (const Value simpler = rule(op)) return simpler;
  }
  return {};
}

}  // namespace gradplan::passes

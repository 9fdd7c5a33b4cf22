#include "ir/conditions.h"

#include <bit>

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

/// Evaluates values that follow from constants in a little work.
class Folder {
 public:
  const Tensor* value_of(Value value) {
    if (const auto found = known_.find(value); found != known_.end()) return &found->second;
    const Op& op = value.op();
    work_ += value.type().elements() + kWorkPerOp;
    if (!op.def->evaluate || op.def->kind == OpKind::contraction || work_ > kMostWork) return nullptr;
    std::vector<const Tensor*> operands;
    for (const Value operand : op.operands) {
      if (operands.emplace_back(value_of(operand)) == nullptr) return nullptr;
    }
    return &(known_[value] = op.def->evaluate(op, operands));
  }

 private:
  static constexpr int64_t kMostWork = 1 << 18;
  static constexpr int64_t kWorkPerOp = 1 << 10;

  ValueMap<Tensor> known_;
  int64_t work_ = 0;
};

bool always_holds(Value holds) {
  Folder folder;
  const Tensor* known = folder.value_of(holds);
  return known != nullptr &&
         std::ranges::all_of(known->elements, [](Scalar each) { return each.integer != 0; });
}

Value integer_like(Value like, int64_t number) {
  return constant(like.builder(), like.type(), Scalar{.integer = number});
}

Value row_major_positions(Builder& builder, const Shape& shape) {
  const TensorType type{DType::i64, shape};
  const Ints strides = row_major_strides(shape);
  Value positions = constant(builder, type, 0.0);
  for (int64_t axis = 0; axis < type.rank(); ++axis)
    positions = positions + iota(builder, type, axis) * static_cast<double>(strides[axis]);
  return positions;
}

}  // namespace

const OpDef kBits{.name = "bits",
                  .infer =
                      [](const Op& op) {
                        const auto& [dtype, shape] = op.operands[0].type();
                        expect(dtype == DType::f32 || dtype == DType::f64, op, "does not take {}",
                               to_string(dtype));
                        return Types{{dtype == DType::f32 ? DType::i32 : DType::i64, shape}};
                      },
                  .evaluate =
                      [](const Op& op, Tensors in) {
                        Tensor result(op.type());
                        std::ranges::transform(in[0]->elements, result.elements.begin(), [&](Scalar x) {
                          return Scalar{.integer = op.type().dtype == DType::i64
                                                       ? std::bit_cast<int64_t>(x.real)
                                                       : std::bit_cast<int32_t>(static_cast<float>(x.real))};
                        });
                        return result;
                      },
                  .axes = keeps_every_axis,
                  .cost = operations(1)};

// The operands are 0 or 1 + the first bad position, and that element's bits.
const OpDef kCheckCondition{.name = "check_condition",
                            .kind = OpKind::effect,
                            .operands = 2,
                            .attributes = {{"shape", AttributeKind::ints},
                                           {"shows", AttributeKind::text},
                                           {"subject", AttributeKind::text}},
                            .infer = [](const Op& op) {
                              for (const Value operand : op.operands)
                                expect_same_type(op, operand.type(), {DType::i64, op.operands[0].shape()});
                              expect(is_valid_shape(op.attributes.ints("shape")), op,
                                     "the shape is not valid");
                              expect(shown_dtype(op).has_value(), op, "'shows' must be a dtype");
                              return Types{};
                            }};

Value bits(Value x) { return apply(kBits, {x}); }

// A key holds a bad element's position in its high bits, and a part of its value in the low ones. So one
// minimum finds the first position together with that part.
void require(Value holds, const std::string& message, Value shown) {
  if (always_holds(holds)) return;
  Builder& builder = holds.builder();
  if (is_narrow(shown.dtype())) shown = convert(shown, DType::f32);
  const Value whole = convert(is_float(shown.dtype()) ? bits(shown) : shown, DType::i64);
  const int64_t part_bits = holds.type().elements() <= INT32_MAX ? 32 : 8;
  const int64_t part_mask = (int64_t{1} << part_bits) - 1;
  const auto shifted = [](const OpDef& def, Value x, int64_t count) {
    return count == 0 ? x : binary(def, x, static_cast<double>(count));
  };
  const Value places = shifted(kShiftLeft, row_major_positions(builder, holds.shape()), part_bits);

  Value smallest;
  Value element = constant(builder, {DType::i64, {}}, 0.0);
  for (int64_t low = 0; low < 8 * byte_size(shown.dtype()); low += part_bits) {
    const Value part = shifted(kShiftRight, whole, low) & integer_like(whole, part_mask);
    const Value keys = select(holds, integer_like(places, INT64_MAX), places | part);
    smallest = keys.rank() == 0 ? keys : reduce_min(keys, axis_range(0, keys.rank()));
    element = element | shifted(kShiftLeft, smallest & integer_like(smallest, part_mask), low);
  }
  const Value fault = select(eq(smallest, integer_like(smallest, INT64_MAX)), 0.0,
                             shifted(kShiftRight, smallest, part_bits) + 1.0);
  builder.add(
      kCheckCondition, {fault, element},
      {{"shape", holds.shape()}, {"shows", std::string(to_string(shown.dtype()))}, {"subject", message}});
}

void require(Value holds, const std::string& message) { require(holds, message, holds); }

bool is_data_check(const Op& op) { return op.is(kCheck) || op.is(kCheckCondition); }

std::optional<DType> shown_dtype(const Op& op) { return parse_dtype(op.attributes.text("shows")); }

}  // namespace gradplan::ir

#include "ir/non_finite.h"

#include "ir/ops/rules.h"
#include "support/non_finite.h"

namespace gradplan::ir {
namespace {

Value find_first(Value x, std::initializer_list<NonFinite> kinds) {
  const int64_t none = x.type().elements() * kNonFiniteKinds;
  // Narrow lanes are twice as fast.
  const TensorType type{none <= INT32_MAX ? DType::i32 : DType::i64, x.shape()};
  const Ints strides = row_major_strides(x.shape());
  Value place = constant(x.builder(), type, 0.0);
  for (int64_t axis = 0; axis < x.rank(); ++axis)
    place = place + iota(x.builder(), type, axis) * static_cast<double>(strides[axis] * kNonFiniteKinds);

  Value firsts = full_like(place, none);
  for (const NonFinite kind : kinds) {
    firsts = select(kind == NonFinite::nan ? ne(x, x) : eq(x, value_of(kind)),
                    place + static_cast<double>(kind), firsts);
  }
  const Value first = reduce_min(firsts, axis_range(0, x.rank()));
  return convert(select(eq(first, none), 0.0, first), DType::i64);
}

}  // namespace

const OpDef kCheckNonFinite{.name = "check_finding",
                            .kind = OpKind::effect,
                            .attributes = {{"shape", AttributeKind::ints}, {"subject", AttributeKind::text}},
                            .infer = [](const Op& op) {
                              const DType dtype = op.operands[0].dtype();
                              expect(dtype == DType::i64, op, "needs i64, but has {}", to_string(dtype));
                              expect(is_valid_shape(op.attributes.ints("shape")), op,
                                     "the shape is not valid");
                              return Types{};
                            }};

Value first_nan(Value x) { return find_first(x, {NonFinite::nan}); }

Value first_non_finite(Value x) {
  return find_first(x, {NonFinite::nan, NonFinite::infinity, NonFinite::negative_infinity});
}

void check_non_finite(Value firsts, const Shape& shape, const std::string& subject) {
  firsts.builder().add(kCheckNonFinite, {firsts}, {{"shape", shape}, {"subject", subject}});
}

}  // namespace gradplan::ir

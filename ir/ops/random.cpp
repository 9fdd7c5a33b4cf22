// Threefry-2x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), written in primitives so that
// the interpreter and every target draw the same bits.

#include <array>

#include "ir/ops/rules.h"

namespace gradplan::ir {
namespace {

/// Two i32 words.
using Words = std::array<Value, 2>;

// The fewest rounds that the paper reports to pass BigCrush.
constexpr int kRounds = 13;

Words words_of(Value wide) {
  return {convert(wide, DType::i32), convert(binary(kShiftRight, wide, 32.0), DType::i32)};
}

/// Encrypts each element of `x` with a scalar key.
Words threefry(const Words& key, Words x) {
  constexpr std::array<double, 8> kRotations{13, 15, 26, 6, 17, 29, 16, 24};
  constexpr double kParity = 0x1BD11BDA;
  const std::array<Value, 3> schedule{key[0], key[1], key[0] ^ key[1] ^ kParity};
  const Shape shape = x[0].shape();
  const auto inject = [&](int count) {
    x[0] = x[0] + broadcast(schedule[count % 3], shape, {});
    x[1] = x[1] + broadcast(schedule[(count + 1) % 3] + static_cast<double>(count), shape, {});
  };
  inject(0);
  for (int round = 0; round < kRounds; ++round) {
    const double rotation = kRotations[round % 8];
    x[0] = x[0] + x[1];
    const Value high = binary(kShiftLeft, x[1], rotation);
    x[1] = (high | binary(kShiftRight, x[1], 32 - rotation)) ^ x[0];
    if (round % 4 == 3) inject(round / 4 + 1);
  }
  return x;
}

Values random_body(const Op& op, const Values& operands) {
  Builder& builder = operands[0].builder();
  const Words seed = words_of(operands[0]);
  const Words call_key = threefry(seed, words_of(operands[1]));

  const Words key = threefry(call_key, words_of(operands[2]));

  const int64_t count = op.type().elements();
  const bool narrow = count <= INT32_MAX;
  const Value position =
      reshape(iota(builder, {narrow ? DType::i32 : DType::i64, {count}}, 0), op.type().shape);
  // The second word has been through the last round; the first has not.
  const Value bits = threefry(key, narrow ? Words{position, full_like(position, 0)} : words_of(position))[1];
  return {convert(binary(kShiftRight, bits, 8.0), DType::f32) * 0x1p-24};
}

}  // namespace

const OpDef kRandom{.name = "random",
                    .kind = OpKind::composite,
                    .operands = 3,
                    .declares_type = true,
                    .infer =
                        [](const Op& op) {
                          for (const Value key : op.operands)
                            expect_same_type(op, key.type(), {DType::i64, {}});
                          return Types{{DType::f32, op.type().shape}};
                        },
                    .body = random_body};

Value random(Value seed, Value counter, int64_t stream, const Shape& shape) {
  const Value number = constant(seed.builder(), seed.type(), Scalar{.integer = stream});
  return apply(kRandom, {seed, counter, number}, {}, TensorType{DType::f32, shape});
}

}  // namespace gradplan::ir

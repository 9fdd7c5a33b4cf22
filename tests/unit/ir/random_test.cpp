#include <array>
#include <bit>

#include "codegen/cpu/machine.h"
#include "passes/pipeline.h"
#include "tests/unit/ir/tensors.h"

namespace gradplan::ir {
namespace {

using Words = std::array<uint32_t, 2>;

Words threefry(int rounds, Words key, Words block) {
  constexpr std::array kRotations{13, 15, 26, 6, 17, 29, 16, 24};
  const std::array<uint32_t, 3> keys{key[0], key[1], 0x1BD11BDA ^ key[0] ^ key[1]};
  for (int done = 0;; ++done) {
    if (done % 4 == 0) {
      block[0] += keys[done / 4 % 3];
      block[1] += keys[(done / 4 + 1) % 3] + done / 4;
    }
    if (done == rounds) return block;
    block[0] += block[1];
    block[1] = std::rotl(block[1], kRotations[done % 8]) ^ block[0];
  }
}

// The known answers that come with Random123.
TEST(Threefry, TheReferenceGivesThePublishedAnswers) {
  const Words ones{0xffffffff, 0xffffffff};
  const Words key{0x13198a2e, 0x03707344};
  const Words block{0x243f6a88, 0x85a308d3};
  EXPECT_EQ(threefry(20, {}, {}), (Words{0x6b200159, 0x99ba4efe}));
  EXPECT_EQ(threefry(20, ones, ones), (Words{0x1cb996fc, 0xbb002be7}));
  EXPECT_EQ(threefry(20, key, block), (Words{0xc4923a9c, 0x483df7a0}));
  EXPECT_EQ(threefry(13, {}, {}), (Words{0x9d1c5ec6, 0x8bd50731}));
  EXPECT_EQ(threefry(13, ones, ones), (Words{0xfd36d048, 0x2d17272c}));
  EXPECT_EQ(threefry(13, key, block), (Words{0xba3e4725, 0xf27d669e}));
}

struct Key {
  int64_t seed;
  int64_t counter;
  int64_t stream;
};

Words words(int64_t value) { return {static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32)}; }

double reference(Key key, int64_t position) {
  Words block = words(key.seed);
  for (const int64_t each : {key.counter, key.stream, position}) block = threefry(13, block, words(each));
  return std::ldexp(block[1] >> 8, -24);
}

Reals draw(Key key, const Shape& shape, bool compiled = false) {
  Module module = parse_function("%seed: i64[], %counter: i64[]",
                                 fmt::format("%stream = constant {{value = {}}} : i64[]\n"
                                             "%r = random %seed, %counter, %stream : f32{}\nreturn %r",
                                             key.stream, to_string(Attribute(shape))));
  if (compiled) passes::run_pipeline(module, codegen::cpu::kTraits);
  const auto scalar = [](int64_t value) { return Tensor({DType::i64, {}}, {.integer = value}); };
  const NamedTensors outputs = run(module, {{"seed", scalar(key.seed)}, {"counter", scalar(key.counter)}});
  Reals values;
  for (const Scalar element : outputs.at("r").elements) values.push_back(element.real);
  return values;
}

TEST(Random, IsThreefryOfSeedCounterStreamAndPosition) {
  for (const Key key :
       {Key{0, 0, 0}, Key{1, 2, 3}, Key{-1, INT64_MAX, INT64_MIN}, Key{1LL << 32, 1LL << 33, 1LL << 34}}) {
    Reals expected(30);
    for (int64_t position = 0; position < 30; ++position) expected[position] = reference(key, position);
    EXPECT_EQ(draw(key, {2, 3, 5}), expected);
    EXPECT_EQ(draw(key, {30}, true), expected);
    EXPECT_EQ(draw(key, {}, true), Reals{expected[0]});
  }
}

constexpr int64_t kDraws = 4096;

/// Pearson's test that the pairs (x[i], y[i]) fill an 8 x 8 grid evenly, as independent uniform numbers do.
/// With 63 degrees of freedom, the bounds leave out about one case in 10^5.
bool is_jointly_uniform(const Reals& x, const Reals& y) {
  std::array<double, 64> counts{};
  for (size_t i = 0; i < x.size(); ++i)
    ++counts.at(static_cast<size_t>(x[i] * 8) * 8 + static_cast<size_t>(y[i] * 8));
  const double expected = static_cast<double>(x.size()) / 64;
  double statistic = 0;
  for (const double count : counts) statistic += (count - expected) * (count - expected) / expected;
  return statistic > 25 && statistic < 126;
}

TEST(Random, NeighbouringKeysAreIndependent) {
  std::vector<Reals> draws;
  // Swapping the parts of a key must not give the same numbers either.
  for (const Key key :
       {Key{0, 0, 0}, Key{1, 0, 0}, Key{0, 1, 0}, Key{0, 0, 1}, Key{1LL << 32, 0, 0}, Key{0, 1LL << 32, 0}}) {
    draws.push_back(draw(key, {kDraws}));
  }
  for (size_t i = 0; i < draws.size(); ++i) {
    for (size_t j = 0; j <= i; ++j)
      EXPECT_EQ(is_jointly_uniform(draws[i], draws[j]), i != j) << i << ", " << j;
  }
}

TEST(Random, NeighbouringPositionsAndLowBitsAreIndependent) {
  const Reals values = draw({7, 0, 0}, {2 * kDraws});
  Reals even;
  Reals odd;
  Reals low_bits;
  for (int64_t i = 0; i < kDraws; ++i) {
    even.push_back(values[2 * i]);
    odd.push_back(values[2 * i + 1]);
    low_bits.push_back(std::fmod(std::ldexp(values[2 * i], 21), 1));
  }
  EXPECT_TRUE(is_jointly_uniform(even, odd));
  EXPECT_TRUE(is_jointly_uniform(even, low_bits));
}

}  // namespace
}  // namespace gradplan::ir

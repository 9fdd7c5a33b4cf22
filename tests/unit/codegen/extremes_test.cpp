// Valid programs at the limits of size and length. They are compiled and never run.

#include <gmock/gmock.h>

#include "tests/unit/codegen/cases.h"

namespace gradplan::test {
namespace {

using namespace ir;

constexpr int64_t two_to(int64_t power) { return int64_t{1} << power; }

/// `step` applied `times` times.
Value repeat(int64_t times, Value x, const std::function<Value(Value)>& step) {
  for (int64_t i = 0; i < times; ++i) x = step(x);
  return x;
}

// clang-format off
const std::vector<Case> kCompilable{
    {"Nothing", [](Program&) {}},
    {"UnusedInput", [](Program& p) { p.in({3}); }},
    {"OnlyACheck", [](Program& p) { check(p.in({two_to(40)}, DType::u8), 3, {}, "label"); }},
    {"StateWrittenToItself", [](Program& p) { const Value x = p.state({3}); write(x->name, x); }},
    {"LargestMap", [](Program& p) { p.out({exp(p.in({kMaxElements}, DType::f64))}); }},
    {"LargestOddSum", [](Program& p) { p.out({reduce_sum(p.in({kMaxElements - 59}), {0})}); }},
    {"LargestTranspose", [](Program& p) { p.out({transpose(p.in({two_to(24) - 1, two_to(24) + 1}), {1, 0})}); }},
    {"LargestSoftmax", [](Program& p) { p.out({softmax(p.in({two_to(40), 10}), 1), softmax(p.in({3, two_to(44)}), 1)}); }},
    {"HugeBatchOfRows", [](Program& p) {
       const Values inputs{p.in({two_to(40), 20}), p.in({30, 20})};
       p.with_gradients(relu(dot(inputs[0], inputs[1], "bi,oi->bo")), inputs);
     }},
    {"HugeDilation", [](Program& p) { p.convolution({2, 4, 9, 9}, {8, 4, 3, 3}, {{1, 1}, {two_to(30), two_to(30)}, {two_to(30), two_to(30)}}); }},
    {"HugeStride", [](Program& p) { p.convolution({2, 4, two_to(40)}, {8, 4, 3}, {{two_to(36)}, {1}, {1}}); }},
    {"LargeStrides", [](Program& p) { p.convolution({2, 3, 224, 224}, {8, 3, 32, 32}, {{32, 32}, {1, 1}, {0, 0}}); }},
    {"HugeWindow", [](Program& p) {
       const Value x = p.in({2, two_to(24)});
       p.with_gradients(max_pool(x, {two_to(20)}, {3}, {2}), {x});
     }},
    {"LongChain", [](Program& p) {
       const Value x = p.in({33});
       p.with_gradients(repeat(1000, x, [](Value y) { return y * y - 0.5; }), {x});
     }},
    {"LongChainOfViews", [](Program& p) {
       p.out({repeat(1000, p.in({6, 35}), [](Value y) { return reshape(transpose(y, {1, 0}), {6, 35}); })});
     }},
    {"LongChainOfShifts", [](Program& p) {
       const auto shifted = [](Value y) { return pad(slice_axis(y, 0, 1, 1000), {0}, {1}, {0}); };
       p.out({repeat(300, p.in({1000}), [&](Value y) { return y + shifted(y); })});
     }},
    {"LongChainOfRotations", [](Program& p) {
       p.out({repeat(300, p.in({1000}), [](Value y) { return concat({slice_axis(y, 0, 333, 1000), slice_axis(y, 0, 0, 333)}, 0); })});
     }},
    {"LongChainOfStrides", [](Program& p) {
       p.out({repeat(100, p.in({9}), [](Value y) { return slice_axis(pad(y, {0}, {8}, {1000}), 0, 0, 8017, 1002); })});
     }},
    {"ManyParts", [](Program& p) {
       Values parts;
       for (int64_t i = 0; i < 100; ++i) parts.push_back(p.in({5, 1 + i % 7}));
       p.with_gradients(tanh(concat(parts, 1)), parts);
     }},
    {"ManyAxes", [](Program& p) {
       const Value x = p.in(Shape(16, 5));
       Ints reversed;
       for (int64_t axis = 15; axis >= 0; --axis) reversed.push_back(axis);
       p.out({x + transpose(x, reversed)});
     }},
};

const std::vector<Case> kTooLarge{
    {"LargestProduct", [](Program& p) { p.out({p.product({two_to(24), two_to(24)}, {two_to(24), two_to(24)}, "mk,nk->mn")}); }},
    // The batch is prime, so no chunks can make it fit.
    {"HugeBatchOfImages", [](Program& p) { p.convolution({two_to(40) + 15, 2, 4, 4}, {3, 2, 3, 3}, {{1, 1}, {1, 1}, {1, 1}}); }},
    {"HugeArena", [](Program& p) {
       const Value x = p.in({two_to(24), two_to(24)}, DType::f64);
       p.with_gradients(repeat(2, x, [](Value y) { return softmax(softmax(y, 0), 1); }), {x});
     }},
};
// clang-format on

class Extreme : public testing::TestWithParam<Case> {};
class TooLarge : public testing::TestWithParam<Case> {};

TEST_P(Extreme, Compiles) { EXPECT_EQ(expect_plan_or_refusal(GetParam().text()), ""); }

TEST_P(TooLarge, IsRefused) {
  EXPECT_THAT(expect_plan_or_refusal(GetParam().text()), testing::HasSubstr("is too large"));
}

INSTANTIATE_TEST_SUITE_P(, Extreme, testing::ValuesIn(kCompilable), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, TooLarge, testing::ValuesIn(kTooLarge), testing::PrintToStringParamName());

}  // namespace
}  // namespace gradplan::test

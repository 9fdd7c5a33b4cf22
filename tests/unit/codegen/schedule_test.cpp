// Programs that are large enough, or awkward enough, to reach each way of scheduling a kernel.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <sstream>

#include "ir/indexing.h"
#include "ir/regions.h"
#include "tests/unit/codegen/cases.h"

namespace gradplan::test {
namespace {

using namespace ir;

// clang-format off
const std::vector<Case> kCases{
    {"RaggedProduct", [](Program& p) { p.out({softplus(p.product({131, 67}, {67, 197}, "mk,kn->mn"))}); }},
    {"ProductOfTransposes", [](Program& p) { p.out({p.product({70, 150}, {139, 70}, "km,nk->mn")}); }},
    {"ProductInSteps", [](Program& p) { p.out({p.product({37, 801}, {70, 801}, "mk,nk->mn") * 2.0}); }},
    {"ProductInStepsF64", [](Program& p) { p.out({p.product({790, 67}, {790, 41}, "km,kn->mn", DType::f64)}); }},
    {"SplitProduct", [](Program& p) { p.out({softplus(p.product({9, 20011}, {20011, 13}, "mk,kn->mn"))}); }},
    {"SplitProductOfTwoAxes", [](Program& p) { p.out({p.product({53, 7, 401}, {401, 17, 53}, "amk,kna->nm")}); }},
    {"TallProduct", [](Program& p) { p.out({p.product({2001, 33}, {40, 33}, "mk,nk->mn")}); }},
    {"TransposedResult", [](Program& p) { p.out({p.product({3, 150}, {150, 2100}, "mk,kn->nm")}); }},
    {"BatchedProduct", [](Program& p) { p.out({p.product({5, 33, 65}, {5, 65, 47}, "bmk,bkn->bmn")}); }},
    {"ProductWithItself", [](Program& p) {
       const Value x = p.in({45, 70});
       p.out({dot(x, x, "mk,nk->mn"), dot(slice_axis(x, 0, 3, 20), slice_axis(x, 0, 20, 37), "km,kn->mn")});
     }},
    {"MatrixTimesVector", [](Program& p) {
       p.out({p.product({500, 601}, {601}, "mk,k->m"), p.product({601, 500}, {601}, "km,k->m"),
              p.product({70001}, {70001}, "k,k->")});
     }},
    {"Attention", [](Program& p) {
       const Values qkv{p.in({2, 33, 3, 16}), p.in({2, 33, 3, 16}), p.in({2, 33, 3, 16})};
       const Value weights = softmax(dot(qkv[0], qkv[1], "bqhd,bkhd->bhqk") * 0.25, 3);
       p.with_gradients(dot(weights, qkv[2], "bhqk,bkhd->bqhd"), qkv);
     }},
    {"PaddedConvolution", [](Program& p) { p.convolution({3, 9, 15, 17}, {19, 9, 3, 3}, {{1, 1}, {1, 1}, {1, 1}}); }},
    {"DeepConvolution", [](Program& p) { p.convolution({1, 70, 5, 7}, {50, 70, 3, 3}, {{1, 1}, {1, 1}, {1, 1}}); }},
    {"FirstConvolution", [](Program& p) { p.convolution({5, 1, 37, 41}, {6, 1, 5, 5}, {{1, 1}, {1, 1}, {2, 2}}); }},
    {"StridedConvolution", [](Program& p) { p.convolution({4, 8, 23, 20}, {18, 4, 3, 4}, {{2, 3}, {2, 1}, {2, -1}, 2}); }},
    {"DepthwiseConvolution", [](Program& p) { p.convolution({3, 20, 21, 19}, {20, 1, 3, 3}, {{1, 1}, {1, 1}, {1, 1}, 20}); }},
    {"ManyPhases", [](Program& p) { p.convolution({2, 4, 41, 45}, {6, 2, 7, 4}, {{5, 6}, {1, 2}, {3, -2}, 2}); }},
    {"WideDilation", [](Program& p) { p.convolution({2, 9, 6, 7}, {20, 9, 3, 3}, {{1, 1}, {50, 44}, {52, 45}}); }},
    {"WideDepthwiseDilation", [](Program& p) { p.convolution({2, 37, 6, 7}, {37, 1, 3, 3}, {{1, 1}, {50, 44}, {52, 45}, 37}); }},
    {"LongFilter", [](Program& p) { p.convolution({1, 2, 700}, {3, 2, 401}, {{1}, {1}, {50}}); }},
    {"VolumeConvolution", [](Program& p) { p.convolution({2, 3, 7, 9, 11}, {10, 3, 3, 2, 3}, {{1, 2, 1}, {1, 1, 2}, {1, 0, 2}}); }},
    {"HalfOfAWideMaskOff", [](Program& p) {
       const Value picked = gather(p.in({1, 1, 4}, DType::i32), p.in({1, 1, 4}, DType::i64), 1);
       p.out({pad(pad(picked, {0, 1, 2}, {0, 1, 0}, {0, 0, 0}, 1), {0, 0, 3}, {0, 0, 0}, {0, 0, 0})});
     }},
    {"SeriesInWideVectors", [](Program& p) {
       for (const DType dtype : {DType::f32, DType::f64}) {
         const Value x = p.in({47, 32 * 3 + 29}, dtype);
         p.out({softplus(x), reduce_sum(softplus(x * 0.5), {1}), reduce_sum(softplus(x * 0.25), {0}), softmax(x, 1)});
       }
     }},
    {"PartsOfAJoin", [](Program& p) {
       const Value x = p.in({150, 61});
       const Value joined = concat({softplus(slice_axis(x, 1, 20, 61)), -slice_axis(x, 1, 0, 20)}, 1);
       const Value planes = concat({p.in({90, 1, 40}) * 2.0, softplus(p.in({90, 2, 40}))}, 1);
       p.out({joined * x, reduce_sum(joined, {0}), planes + p.in({90, 3, 40})});
     }},
    {"GradientOfASplit", [](Program& p) {
       const Value x = p.in({70, 4 * 37});
       const auto gate = [&](int64_t i) { return slice_axis(x, 1, 37 * i, 37 * (i + 1)); };
       p.with_gradients(softplus(gate(0)) * gate(1) + softplus(gate(3)), {x});
     }},
    {"LargerThanTheCache", [](Program& p) {
       const Value rows = concat({softplus(p.in({2100, 496})), -softplus(p.in({2100, 528}))}, 1);
       const auto corner = [&](int64_t row, int64_t column) { return slice(rows, {row, column}, {row + 2090, column + 1020}, {1, 1}); };
       p.out({dot(corner(0, 0), p.in({1020, 9}), "mk,kn->mn"), dot(corner(10, 4), p.in({2090, 9}), "km,kn->mn")});
     }},
    {"CausalBands", [](Program& p) {
       for (const auto& [queries, keys] : {std::pair(200, 200), {290, 131}, {129, 300}}) {
         const Values qkv{p.in({2, queries, 8}), p.in({2, keys, 8}), p.in({2, keys, 5})};
         p.with_gradients(attention(qkv[0], qkv[1], qkv[2], {.causal = true, .scale = 0.3}), qkv);
       }
     }},
    {"BandedMasks", [](Program& p) {
       for (const auto& [queries, keys, causal] : {std::tuple(260, 260, false), {290, 131, true}, {129, 300, false}}) {
         const Values qkv{p.in({2, queries, 8}), p.in({2, keys, 8}), p.in({2, keys, 5})};
         const auto position = [&](int64_t axis) { return iota(qkv[0].builder(), {DType::i64, {queries, keys}}, axis); };
         const Value is_near = lt(position(1), position(0) + 3.0) & ~le(position(1) - position(0), -41.0);
         const Value mask = broadcast(select(is_near, p.in({queries, keys}), -HUGE_VAL), {2, queries, keys}, {1, 2});
         p.with_gradients(attention(qkv[0], qkv[1], qkv[2], {.mask = mask, .causal = causal, .scale = 0.3}), qkv);
       }
     }},
    {"RecurrentLayer", [](Program& p) {
       const Values given{p.in({3, 128}), p.in({256, 128}) * 0.05, p.in({9, 3, 256})};
       const auto step = [&](const Values& in) {
         const Value gates = tanh(dot(in[0], given[1], "bi,oi->bo") + in[1]);
         const Value next = slice_axis(gates, 1, 0, 128) * slice_axis(gates, 1, 128, 256) + in[0];
         return Values{next, next};
       };
       p.with_gradients(scan(given[0].builder(), 9, {given[0]}, {given[2]}, step)[1], given);
     }},
    {"Transposes", [](Program& p) {
       p.out({transpose(p.in({301, 259}), {1, 0}), transpose(p.in({7, 35, 67}, DType::f64) * 2.0, {0, 2, 1}),
              transpose(p.in({33, 5, 18}, DType::i32), {2, 1, 0})});
     }},
    {"SplitReductions", [](Program& p) {
       const Value x = p.in({1 << 17});
       p.out({reduce_sum(x * x, {0}), reduce_max(p.in({4096, 33}), {0})});
     }},
    {"PaddedSplitReductions", [](Program& p) {
       const Value negative = -abs(p.in({100003})) - 1.0;
       p.out({reduce_sum(negative, {0}), reduce_max(negative, {0}), argmax(negative, 0),
              reduce_min(p.in({20011, 3}, DType::i64) + 5.0, {0})});
     }},
    {"RowNorms", [](Program& p) {
       const Value x = p.in({401, 197});
       p.with_gradients(log_softmax(normalize(x, {1}, 1e-5), 1), {x});
     }},
    {"BatchNormAndPool", [](Program& p) {
       const Values inputs{p.in({9, 2, 18, 22}), p.in({17, 2, 1, 1})};
       const Value y = conv(inputs[0], inputs[1], {{1, 1}, {1, 1}, {0, 0}}, {9, 17, 18, 22});
       const Value windows = window(window(normalize(y, {0, 2, 3}, 1e-5), 2, 2, 2), 3, 3, 2);
       p.with_gradients(tanh(mean(windows, {4, 5})), inputs);
     }},
    {"MaxPool", [](Program& p) {
       const Value x = p.in({6, 11, 35, 37});
       p.with_gradients(max_pool(x, {3, 2}, {2, 2}, {1, 1}), {x});
     }},
    {"Embedding", [](Program& p) {
       const Value table = p.state({1001, 75});
       const Value tokens = fmod(iota(table.builder(), {DType::i64, {301}}, 0) * p.in({301}, DType::i64), 1003.0) - 1.0;
       const Value rows = tanh(gather(table, broadcast(tokens, {301, 75}, {0}), 0));
       p.out({rows});
       write(table->name, table - grad({rows}, {table}, {p.in({301, 75})})[0] * 0.5);
     }},
    {"ScattersInPlace", [](Program& p) {
       const Values all{p.state({70, 1000}), p.state({8, 33}), p.state({1, 40})};
       write(all[0]->name, scatter(kScatterMax, all[0], p.in({70, 45}, DType::u8), p.in({70, 45}), 1));
       write(all[1]->name, scatter(kScatterSet, all[1], p.in({8, 33}, DType::i32), all[1], 0));
       const Value row = spread(reshape(all[2], {40}), {5, 40}, {0});
       write(all[2]->name, scatter(kScatterAdd, all[2], p.in({5, 40}, DType::i64) - 4.0, row, 0));
     }},
    {"Histogram", [](Program& p) {
       const Value bins = p.in({5003}, DType::i32) * p.in({5003}, DType::i32);
       p.out({scatter(kScatterAdd, p.in({41}), bins, p.in({5003}), 0)});
     }},
    {"NearestNeighbours", [](Program& p) {
       const Value x = p.in({67, 1003});
       p.with_gradients(gather(x, argsort(abs(x), 1, 13, false), 1), {x});
       p.out({argsort(p.in({700, 3}, DType::u8), 0, 20, true)});
     }},
    {"LongSorts", [](Program& p) {
       p.out({argsort(p.in({40009}), 0, 5, true), argsort(p.in({2, 20011}, DType::i32), 1, 40, false),
              argsort(p.in({5003}, DType::i64), 0, 5003, true), argsort(p.in({3001, 2}), 0, 2500, false)});
     }},
    {"SortOfSpecialValues", [](Program& p) {
       const Value x = convert(p.in({9, 200}, DType::i32) - 3.0, DType::f32);
       const Value keys = x / convert(p.in({9, 200}, DType::i32) - 3.0, DType::f32);
       p.out({argsort(keys, 1, 200, false), argsort(keys, 1, 9, true), argsort(convert(keys, DType::f64), 0, 9, true)});
     }},
    {"LongCumsum", [](Program& p) {
       const Value x = p.in({3, 20011});
       p.with_gradients(cumsum(x, 1), {x});
       p.out({cumsum(p.in({301, 5}, DType::i32), 0, true)});
     }},
    {"ConcatOfLongRows", [](Program& p) {
       p.out({concat({p.in({2, 5003}), tanh(p.in({2, 3})), broadcast(p.in({2}), {2, 3001}, {0}), p.in({2, 4001})}, 1)});
     }},
    {"IntegerDivision", [](Program& p) {
       for (const DType dtype : {DType::i64, DType::i32, DType::u8}) {
         const Value x = p.in({500}, dtype) + identity_of(kMaximum, dtype) - 3.0;
         const Value y = p.in({500}, dtype) - 4.0;
         p.out({floor_div(x, y), fmod(x, y), floor_div(y, 3.0), fmod(y, -3.0)});
       }
     }},
    {"RemaindersOfHugeQuotients", [](Program& p) {
       for (const auto& [dtype, scale] : {std::pair(DType::f32, 0x1p100), {DType::f32, 0x1p12}, {DType::f64, 0x1p1000}}) {
         const Value x = p.in({300}, dtype) * scale;
         p.out({fmod(x, p.in({300}, dtype) / scale)});
       }
     }},
    {"Swap", [](Program& p) {
       const Values both{p.state({300, 301}), p.state({300, 301})};
       write(both[0]->name, both[1]);
       write(both[1]->name, both[0] * 2.0);
     }},
    {"UpdatesFromOtherPoints", [](Program& p) {
       const Values all{p.state({301, 301}), p.state({90001}), p.state({70, 70}), p.state({301, 270})};
       write(all[0]->name, all[0] + transpose(all[0], {1, 0}) * 2.0);
       write(all[1]->name, pad(slice_axis(all[1], 0, 0, 90000), {1}, {0}, {0}));
       write(all[2]->name, dot(all[2], all[2], "mk,kn->mn"));
       write(all[3]->name, softmax(all[3], 0));
     }},
    {"OldValueAfterNew", [](Program& p) {
       const Value old = p.state({301, 301});
       const Value next = tanh(old);
       write(old->name, next);
       p.out({next, spread(reduce_sum(next, {0}), old.shape(), {1}) + old});
     }},
    {"FailedCheck", [](Program& p) {
       const Value weight = p.state({70, 1000});
       write(weight->name, weight - p.product({9, 70}, {9, 1000}, "bo,bi->oi"));
       check(p.in({300, 300}, DType::i32), 8, {}, "first");
       const Value labels = pad(p.in({90000}, DType::i64) + 1.0, {70001}, {0}, {0});
       check(labels, 7, {7}, "second");
     }},
    {"SmallLoop", [](Program& p) {
       const Value weight = p.in({12, 12});
       const Values start{p.in({3, 12})};
       const Values results = scan(weight.builder(), 9, start, {p.in({9, 3, 12})}, [&](const Values& in) {
         const Value next = softmax(dot(in[0], weight, "bi,io->bo") + in[1], 1);
         return Values{next, next};
       });
       p.with_gradients(results[1], {weight, start[0]});
     }},
    {"BatchMomentsOfFewExamples", [](Program& p) {
       const Values inputs{p.in({2, 1, 50, 48}), p.in({16, 1, 1, 1})};
       p.out({normalize(conv(inputs[0], inputs[1], {{1, 1}, {1, 1}, {0, 0}}, {2, 16, 50, 48}), {0, 2, 3}, 1e-5),
              moments(p.in({6000, 12}), {0}).variance});
     }},
    {"SortsByDigits", [](Program& p) {
       p.out({argsort(p.in({2, 17001}), 1, 17001, false), argsort(p.in({4100, 3}, DType::i64), 0, 900, true),
              argsort(p.in({5, 77}, DType::f64), 1, 77, true), argsort(p.in({300}, DType::boolean), 0, 300, false)});
     }},
    {"ConcatsOfManyParts", [](Program& p) {
       const Value x = p.in({37, 200});
       Values equal;
       Values unequal;
       for (int64_t i = 0; i < 70; ++i) {
         equal.push_back(slice_axis(x, 1, i, i + (i % 9 == 0 ? 4 : 2)) * static_cast<double>(i));
         if (i < 20) unequal.push_back(slice_axis(x, 0, i, i + 1 + i % 13) + static_cast<double>(i));
       }
       const Value stack = concat({equal.begin() + 1, equal.begin() + 9}, 0);
       p.out({concat(equal, 1), softmax(concat(unequal, 0), 1), stack * stack, reduce_sum(stack, {0})});
     }},
    {"FewRowsOfATable", [](Program& p) {
       const auto rows = [&](int64_t count) { return broadcast(p.in({count}, DType::i64), {count, 9}, {0}); };
       const Value zeros = full_like(p.in({5000, 9}), 0);
       const Value first = scatter(kScatterAdd, zeros, rows(40), p.in({40, 9}), 0);
       const Value sum = first - scatter(kScatterMax, zeros, rows(7), p.in({7, 9}), 0) * 3.0;
       p.out({reduce_sum(sum * sum, {0, 1}), reduce_sum(abs(first), {0}), gather(sum, rows(30), 0)});
     }},
    {"SliceOfSliceWithOneElement", [](Program& p) {
       p.out({slice_axis(slice_axis(p.in({9}), 0, 1, 9, 2), 0, 1, 3, 2)});
     }},
};
// clang-format on

class Schedules : public testing::TestWithParam<Case> {};

TEST_P(Schedules, MatchTheInterpreter) {
  const std::string text = GetParam().text();
  SCOPED_TRACE(text);
  const Reference reference = run_reference(text, 0);
  for (const CompileOptions& target : runnable_targets()) expect_matches(text, reference, target);
}

INSTANTIATE_TEST_SUITE_P(, Schedules, testing::ValuesIn(kCases), testing::PrintToStringParamName());

/// Fails unless, for each list of words, some line of some case's kernels has them all.
void expect_reached(const CompileOptions& target, const std::vector<std::vector<std::string>>& wanted) {
  std::vector<std::string> lines;
  for (const Case& each : kCases) {
    std::istringstream text(
        driver::Compiler(target).listing(fused_module(each.text(), target), codegen::Listing::kernels));
    for (std::string line; std::getline(text, line);) lines.push_back(line);
  }
  for (const std::vector<std::string>& words : wanted) {
    const auto has_all = [&](const std::string& line) {
      return std::ranges::all_of(
          words, [&](const std::string& word) { return line.find(word) != std::string::npos; });
    };
    EXPECT_TRUE(std::ranges::any_of(lines, has_all)) << target.arch << ": " << testing::PrintToString(words);
  }
}

// When tuning moves a threshold past every case, add one that is past it again.
TEST(ScheduleCases, ReachEverySchedule) {
  for (const char* arch : {"x86-64-v3", "x86-64-v4"}) {
    expect_reached({.arch = arch}, {{"for each step"},
                                    {"write", ".partial"},
                                    {"scratch", ".transposed"},
                                    {"scratch", ".packed"},
                                    {"write", ".packed"},
                                    {"scratch", ".packed", "strides"},
                                    {"scratch reduce_"},
                                    {"scratch", ".room"},
                                    {"update", ".room"},
                                    {"row_owners"},
                                    {"past the cache"},
                                    {"kernel pack"}});
  }
  expect_reached(
      {.target = "cuda"},
      {{"scratch"}, {"scratch", ".transposed"}, {"part grid"}, {"  repeat"}, {"sum_parts"}, {"block("}});
}

}  // namespace
}  // namespace gradplan::test

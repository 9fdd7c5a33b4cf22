// Programs that are large enough, or awkward enough, to reach each way of scheduling a kernel.

#include <gtest/gtest.h>

#include <cstdlib>

#include "ir/axes.h"
#include "ir/ops.h"
#include "tests/unit/codegen/differential.h"

namespace gradplan::test {
namespace {

using namespace ir;

class Program {
 public:
  Program(Module& module, Builder& builder) : module_(module), builder_(builder) {}

  Value in(const Shape& shape, DType dtype = DType::f32) {
    return input(builder_, fmt::format("x{}", names_++), {dtype, shape});
  }
  Value state(const Shape& shape) {
    module_.state.push_back({fmt::format("s{}", names_++), {DType::f32, shape}});
    return read(builder_, module_.state.back());
  }
  void out(const Values& values) {
    for (const Value value : values) output(fmt::format("y{}", names_++), value);
  }
  void with_gradients(Value y, const Values& inputs) {
    out({y});
    out(grad({y}, inputs, {in(y.shape(), y.dtype())}));
  }
  Value product(const Shape& lhs, const Shape& rhs, const std::string& equation, DType dtype = DType::f32) {
    const Value left = in(lhs, dtype);
    return dot(left, in(rhs, dtype), equation);
  }
  /// With a bias, an activation and every gradient.
  void convolution(const Shape& x_shape, const Shape& weight_shape, const ConvGeometry& geometry) {
    Shape shape{x_shape[0], weight_shape[0]};
    for (size_t i = 0; i < geometry.stride.size(); ++i) {
      const int64_t span = (weight_shape[2 + i] - 1) * geometry.dilation[i] + 1;
      shape.push_back((x_shape[2 + i] + 2 * geometry.padding[i] - span) / geometry.stride[i] + 1);
    }
    const Values inputs{in(x_shape), in(weight_shape), in({shape[1]})};
    with_gradients(softplus(conv(inputs[0], inputs[1], geometry, shape) + broadcast(inputs[2], shape, {1})),
                   inputs);
  }

 private:
  Module& module_;
  Builder& builder_;
  int64_t names_ = 0;
};

struct Case {
  const char* name;
  void (*build)(Program&);

  std::string text() const {
    return program_text([&](Module& module, Builder& builder) {
      Program program(module, builder);
      build(program);
    });
  }
};

void PrintTo(const Case& each, std::ostream* stream) { *stream << each.name; }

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
    {"LongFilter", [](Program& p) { p.convolution({1, 2, 700}, {3, 2, 401}, {{1}, {1}, {50}}); }},
    {"VolumeConvolution", [](Program& p) { p.convolution({2, 3, 7, 9, 11}, {10, 3, 3, 2, 3}, {{1, 2, 1}, {1, 1, 2}, {1, 0, 2}}); }},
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
  for (const codegen::Options& target : runnable_targets()) {
    expect_matches(text, reference, target);
    if (target.target != plan::Target::cuda) continue;
    const std::string kernels =
        codegen::listing(fused_module(text, target), target, codegen::Listing::kernels);
    if (kernels.find("library product") == std::string::npos) continue;
    SCOPED_TRACE("with no library algorithm");
    setenv("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS", "0", 1);
    expect_matches(text, reference, target);
    unsetenv("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS");
  }
}

INSTANTIATE_TEST_SUITE_P(, Schedules, testing::ValuesIn(kCases), testing::PrintToStringParamName());

/// Fails unless, for each list of words, some line of some case's kernels has them all.
void expect_reached(const codegen::Options& target, const std::vector<std::vector<std::string>>& wanted) {
  std::vector<std::string> lines;
  for (const Case& each : kCases) {
    std::istringstream text(
        codegen::listing(fused_module(each.text(), target), target, codegen::Listing::kernels));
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
                                    {"kernel pack"}});
  }
  expect_reached({.target = plan::Target::cuda, .arch = "sm_80"}, {{"library product"}, {"scratch"}});
}

}  // namespace
}  // namespace gradplan::test

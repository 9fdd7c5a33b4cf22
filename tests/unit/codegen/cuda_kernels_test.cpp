// The kernels that a block's warps compute together, in every shape and precision, on the simulated GPU.

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>

#include "codegen/cuda/block_product.h"
#include "ir/indexing.h"
#include "tests/unit/codegen/cases.h"

namespace gradplan::test {
namespace {

using namespace ir;
using Build = std::function<void(Program&)>;

std::string text_of(const Build& build) {
  return program_text([&](Module& module, Builder& builder) {
    Program program(module, builder);
    build(program);
  });
}

std::map<std::string, double> with_tiles(const codegen::cuda::ProductShape& shape) {
  return {{"product_rows", shape[0]}, {"product_columns", shape[1]}, {"product_terms", shape[2]}};
}

std::string kernels_of(const std::string& text, const CompileOptions& options) {
  return driver::Compiler(options).listing(fused_module(text, options), codegen::Listing::kernels);
}

class InPrecision : public testing::TestWithParam<Precision> {
 protected:
  static CompileOptions gpu() {
    CompileOptions options = runnable_targets().back();
    options.precision = GetParam();
    return options;
  }

  /// As docs/numerics.md states it, and as a share of a tensor's largest value.
  static double bound() { return GetParam() == Precision::bf16 ? 0x1p-5 : 0x1p-8; }

  /// Fails unless the kernels have each of `words`, and the results are the interpreter's.
  static void expect_right(const Build& build, const CompileOptions& options,
                           const std::vector<std::string>& words) {
    const std::string text = text_of(build);
    SCOPED_TRACE(text);
    const std::string kernels = kernels_of(text, options);
    for (const std::string& word : words)
      EXPECT_NE(kernels.find(word), std::string::npos) << word << " in " << kernels;
    Reference reference = run_reference(text, 0);
    if (GetParam() != Precision::f32) reference.bound = bound();
    expect_matches(text, reference, options);
  }
};

/// Each of the four ways for a product's operands to lie in memory.
Value product(Program& p, int64_t way, int64_t m, int64_t n, int64_t k, DType dtype = DType::f32) {
  const bool by_terms[] = {way % 2 == 0, way / 2 % 2 == 0};
  return p.product(by_terms[0] ? Shape{m, k} : Shape{k, m}, by_terms[1] ? Shape{n, k} : Shape{k, n},
                   fmt::format("{},{}->mn", by_terms[0] ? "mk" : "km", by_terms[1] ? "nk" : "kn"), dtype);
}

// Each shape gets one of the eight layouts, or with GRADPLAN_EVERY_LAYOUT all of them.
TEST_P(InPrecision, EveryTileShapeWithRaggedEdges) {
  const DType dtype = GetParam() == Precision::bf16 ? DType::bf16 : DType::f32;
  const int64_t layouts = std::getenv("GRADPLAN_EVERY_LAYOUT") != nullptr ? 8 : 1;
  auto way = static_cast<int64_t>(GetParam());
  for (const codegen::cuda::ProductShape& shape : codegen::cuda::product_shapes(dtype)) {
    CompileOptions options = gpu();
    options.costs = with_tiles(shape);
    for (int64_t i = 0; i < layouts; ++i, ++way) {
      // Multiples of 8 are copied in vectors. The others are primes or nearly, so no smaller box divides
      // them.
      const int64_t more = way / 4 % 2 == 0 ? 8 : 3;
      const int64_t steps = shape[0] * shape[1] > 2048 ? 1 : 4;
      expect_right(
          [&](Program& p) {
            p.out({product(p, way, shape[0] + more, shape[1] + more, steps * shape[2] + more)});
          },
          options, {fmt::format("{} block({}x{}x{})", to_string(GetParam()), shape[0], shape[1], shape[2])});
    }
  }
}

TEST_P(InPrecision, ProductsKeepTheirStatedBound) {
  constexpr int64_t kTerms = 40;
  const double rounding = GetParam() == Precision::bf16   ? 0x1p-8
                          : GetParam() == Precision::tf32 ? 0x1p-11
                                                          : 0;
  const Build build = [&](Program& p) {
    const Value a = p.in({48, kTerms});
    const Value b = p.in({kTerms, 24});
    const auto wide = [](Value x, Value y) {
      return dot(convert(x, DType::f64), convert(y, DType::f64), "mk,kn->mn");
    };
    const Value error = abs(convert(dot(a, b, "mk,kn->mn"), DType::f64) - wide(a, b));
    p.out({le(error, wide(abs(a), abs(b)) * (2 * rounding + rounding * rounding + kTerms * 0x1p-24))});
  };
  expect_right(build, gpu(), {fmt::format(") {} block(", to_string(GetParam()))});
}

TEST_P(InPrecision, Convolutions) {
  const std::vector<std::pair<Build, std::string>> cases{
      {[](Program& p) { p.convolution({2, 16, 7, 6}, {24, 16, 3, 3}, {{1, 1}, {1, 1}, {1, 1}}); },
       "conv_weight_grad"},
      {[](Program& p) { p.convolution({3, 3, 13, 12}, {16, 3, 5, 5}, {{2, 2}, {1, 1}, {2, 2}}); }, "block("},
      {[](Program& p) { p.convolution({2, 16, 9, 8}, {16, 8, 4, 3}, {{2, 2}, {1, 2}, {1, 1}, 2}); },
       "part grid"},
  };
  for (const auto& [build, word] : cases) expect_right(build, gpu(), {word});
}

struct Windowed {
  Shape image;
  Shape weight;
  ConvGeometry geometry;
};

TEST(ImageWindows, ServeTheTapsOfAConvolutionAndOfItsInputGradient) {
  const std::vector<Windowed> cases{{{2, 16, 9, 19}, {24, 16, 3, 3}, {{1, 1}, {1, 1}, {1, 1}}},
                                    {{1, 40, 18, 7}, {16, 40, 3, 2}, {{1, 1}, {1, 1}, {0, 0}}},
                                    {{1, 32, 11, 10}, {32, 16, 3, 3}, {{1, 1}, {2, 3}, {2, 1}, 2}},
                                    {{3, 16, 70}, {16, 16, 5}, {{1}, {1}, {2}}},
                                    {{1, 16, 4, 5, 9}, {16, 16, 3, 3, 3}, {{1, 1, 1}, {1, 1, 1}, {1, 1, 1}}},
                                    {{2, 16, 14, 16}, {16, 16, 4, 4}, {{2, 2}, {1, 1}, {1, 1}}}};
  for (int64_t count = 0; const Windowed& each : cases) {
    const std::string text = text_of(
        [&](Program& p) { p.convolution(each.image, each.weight, each.geometry, /*is_computed=*/true); });
    Reference reference = run_reference(text, 0);
    for (const Precision precision : {Precision::tf32, Precision::bf16}) {
      CompileOptions options = runnable_targets().back();
      options.precision = precision;
      options.costs = with_tiles({64 << (count % 3), 16, precision == Precision::bf16 ? 16 : 8});
      options.costs["multiprocessors"] = 1;  // or sums this small are split by their taps
      options.costs["window_axes"] = count++ % 4 == 3 ? 1 : 2;
      const std::string kernels = kernels_of(text, options);
      SCOPED_TRACE(kernels);
      EXPECT_NE(kernels.find("window("), std::string::npos);
      reference.bound = precision == Precision::bf16 ? 0x1p-5 : 0x1p-8;
      expect_matches(text, reference, options);
    }
  }
}

TEST(Tf32Products, RoundInOneInstructionWhereTheGpuCan) {
  CompileOptions options = runnable_targets().back();
  options.precision = Precision::tf32;
  options.arch = "sm_90";
  const std::string text = text_of([](Program& p) { p.out({product(p, 1, 40, 24, 72)}); });
  const plan::Plan plan = driver::Compiler(options).generate(fused_module(text, options));
  EXPECT_NE(
      std::string(reinterpret_cast<const char*>(plan.code.data()), plan.code.size()).find("cvt.rn.tf32.f32"),
      std::string::npos);
  Reference reference = run_reference(text, 0);
  reference.bound = 0x1p-8;
  setenv("GRADPLAN_SIMULATOR_SM", "90", 1);
  expect_matches(text, reference, options);
  unsetenv("GRADPLAN_SIMULATOR_SM");
}

TEST_P(InPrecision, LongProductsAreSummedInParts) {
  expect_right(
      [](Program& p) {
        p.out({product(p, 3, 16, 24, 4099), p.product({7, 600, 9}, {7, 600, 16}, "blm,bln->mn")});
      },
      gpu(), {"sum_parts", ".partial"});
}

TEST_P(InPrecision, LibraryProductsAndTheirFallbacks) {
  const CompileOptions options = with_every_rewrite(gpu());
  const std::vector<std::pair<Build, std::string>> cases{
      {[](Program& p) { p.out({p.product({3, 12, 400}, {3, 400, 9}, "bmk,bkn->bmn")}); }, "library product"},
      {[](Program& p) { p.out({product(p, 0, 19, 16, 400) + broadcast(p.in({16}), {19, 16}, {1})}); },
       "with bias"},
      {[](Program& p) { p.out({product(p, 3, 12, 10, 401) + p.in({12, 10})}); }, "with addend"},
      {[](Program& p) {
         const Value total = p.state({12, 10});
         write(total->name, total + product(p, 1, 12, 10, 400));
       },
       "library product"}};
  for (const char* algorithms : {"1", "0"}) {
    setenv("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS", algorithms, 1);
    for (const auto& [build, word] : cases) expect_right(build, options, {word});
  }
  unsetenv("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS");
}

struct Heads {
  int64_t heads;
  int64_t queries;
  int64_t keys;
  int64_t width;
  int64_t value_width;
  bool is_causal;
  bool has_mask;
  bool has_dropout = false;
};

TEST_P(InPrecision, AttentionStoresNoScores) {
  for (const Heads& each : std::vector<Heads>{{2, 13, 13, 7, 7, true, false},
                                              {1, 131, 131, 64, 64, true, false},
                                              {1, 20, 70, 24, 8, false, true},
                                              {1, 19, 83, 8, 8, true, true},
                                              {2, 70, 83, 16, 8, true, true, true},
                                              {1, 32, 16, 8, 8, false, false, true},
                                              {1, 70, 35, 128, 128, false, false},
                                              {3, 2, 5, 1, 1, false, false}}) {
    const Build build = [&](Program& p) {
      const Values qkv{p.in({each.heads, each.queries, each.width}),
                       p.in({each.heads, each.keys, each.width}),
                       p.in({each.heads, each.keys, each.value_width})};
      Scoring scoring{.causal = each.is_causal, .scale = 1 / std::sqrt(static_cast<double>(each.width))};
      if (each.has_mask) {
        // Some queries see nothing at all.
        const Value hidden = lt(p.in({each.queries, each.keys}) +
                                    broadcast(p.in({each.queries}) * 9.0, {each.queries, each.keys}, {0}),
                                0.0);
        scoring.mask = broadcast(select(hidden, -INFINITY, p.in(hidden.shape())),
                                 {each.heads, each.queries, each.keys}, {1, 2});
      }
      if (each.has_dropout) scoring.kept = lt(p.in({each.heads, each.queries, each.keys}), 0.5);
      p.with_gradients(attention(qkv[0], qkv[1], qkv[2], scoring), qkv);
    };
    expect_right(build, gpu(), {"norm of", "output of", "query_grad of", "key_grad of", "value_grad of"});
    if (each.keys > 100) {
      EXPECT_EQ(kernels_of(text_of(build), gpu()).find("131,131"), std::string::npos);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, InPrecision, testing::Values(Precision::f32, Precision::tf32, Precision::bf16),
                         [](const auto& each) { return std::string(to_string(each.param)); });

TEST(HalfProducts, EveryLayoutAndTheLibrary) {
  for (int64_t way = 0; way < 8; ++way) {
    CompileOptions options = runnable_targets().back();
    if (way >= 4) options = on_a_small_gpu(options);
    const std::string text = text_of([&](Program& p) {
      const int64_t terms = 400 + way % 3;
      const Value a = convert(p.in(way % 2 == 0 ? Shape{24, terms} : Shape{terms, 24}), DType::f16);
      const Value b = convert(p.in(way / 2 % 2 == 0 ? Shape{40, terms} : Shape{terms, 40}), DType::f16);
      const std::string equation =
          fmt::format("{},{}->mn", way % 2 == 0 ? "mk" : "km", way / 2 % 2 == 0 ? "nk" : "kn");
      p.out({convert(dot(a, b, equation), DType::f32)});
    });
    const std::string kernels = kernels_of(text, options);
    EXPECT_NE(kernels.find(way >= 4 ? "library product" : " f16 block("), std::string::npos) << kernels;
    Reference reference = run_reference(text, 0);
    reference.bound = 0x1p-8;
    expect_matches(text, reference, options);
  }
}

TEST(DoubleProducts, EveryLayout) {
  for (int64_t way = 0; way < 4; ++way) {
    CompileOptions options = runnable_targets().back();
    options.costs = with_tiles({32 << way / 2, 64, 8});
    const std::string text =
        text_of([&](Program& p) { p.out({product(p, way, 70, 66 + way, 30, DType::f64)}); });
    expect_matches(text, run_reference(text, 0), options);
  }
}

}  // namespace
}  // namespace gradplan::test

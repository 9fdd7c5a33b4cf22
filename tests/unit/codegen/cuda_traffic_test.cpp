// What keeps a GPU's traffic down: sums in their neighbours' kernels, wide accesses and sorted scatters.

#include <gtest/gtest.h>

#include <iostream>
#include <numeric>

#include "ir/indexing.h"
#include "simulator/sample/counters.h"
#include "simulator/sample/sparse_launch.h"
#include "support/random.h"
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

plan::Plan plan_of(const Build& build, const CompileOptions& options = runnable_targets().back()) {
  return driver::Compiler(options).generate(fused_module(text_of(build), options));
}

const plan::Variant& variant_of(const plan::Plan& plan) { return plan.entries[0].variants[0]; }

std::string code_of(const plan::Plan& plan) {
  return {reinterpret_cast<const char*>(plan.code.data()), plan.code.size()};
}

/// Checks the results, and gives the kernels.
std::string expect_right(const Build& build, const CompileOptions& options = runnable_targets().back()) {
  const std::string text = text_of(build);
  SCOPED_TRACE(text);
  Reference reference = run_reference(text, 0);
  if (text.find("bf16") != std::string::npos) reference.bound = 0x1p-7;
  expect_matches(text, reference, options);
  return driver::Compiler(options).listing(fused_module(text, options), codegen::Listing::kernels);
}

int64_t readers_of(const plan::Plan& plan, const std::string& name) {
  return std::ranges::count_if(variant_of(plan).launches, [&](const plan::Launch& launch) {
    return std::ranges::any_of(launch.arguments, [&](const plan::Argument& argument) {
      return variant_of(plan).buffers[argument.buffer].name == name;
    });
  });
}

TEST(PartialResults, AConvolutionSumsItsOwnTiles) {
  const Build build = [](Program& p) {
    const Value x = p.in({5, 8, 23, 19});
    const Value y = conv(x, p.in({24, 8, 3, 3}), {{1, 1}, {1, 1}, {1, 1}}, {5, 24, 23, 19});
    p.out({reduce_sum(y * y, {0, 2, 3}), reduce_max(y, {0, 2, 3})});
  };
  EXPECT_NE(expect_right(build).find(".partial"), std::string::npos);
  const plan::Plan plan = plan_of(build);
  EXPECT_EQ(variant_of(plan).launches.back().arguments.size(), 4) << "one launch finishes both";
  EXPECT_LT(plan.arena_bytes, 5 * 24 * 23 * 19 * 4) << "the convolution's result is not stored";
}

TEST(PartialResults, TheirManyRowsTakeAThirdLaunch) {
  CompileOptions options = runnable_targets().back();
  options.costs = {{"product_rows", 16}, {"product_columns", 16}, {"product_terms", 8}};
  const std::string kernels = expect_right(
      [](Program& p) { p.out({reduce_sum(abs(p.product({65'603, 8}, {8, 8}, "mk,kn->mn")), {0})}); },
      options);
  EXPECT_NE(kernels.find("finish_2"), std::string::npos) << kernels;
}

TEST(PartialResults, ALayerNormsGradientsReadTheCotangentInOneKernel) {
  const Build build = [](Program& p) {
    const Values in{p.in({4099, 72}), p.in({72})};
    const Value y = normalize(in[0], {1}, 1e-5) * broadcast(in[1], in[0].shape(), {1});
    p.out(grad({y}, in, {p.in(y.shape())}));
  };
  EXPECT_NE(expect_right(build).find(".partial"), std::string::npos);
  EXPECT_EQ(readers_of(plan_of(build), "x2"), 1);
}

TEST(Vectors, NarrowRowsOfOddLengthMoveSixteenBytes) {
  const Build build = [](Program& p) {
    const Value x = convert(p.in({1, 1003}, DType::bf16), DType::f32);
    p.out({convert(softmax(x, 1), DType::bf16)});
  };
  expect_right(build);
  const std::string code = code_of(plan_of(build));
  EXPECT_NE(code.find("ld.global.nc.v4.b32"), std::string::npos);
  EXPECT_NE(code.find("st.global.v4.b32"), std::string::npos);
}

TEST(SharedLaunches, EqualPartsShareTheirCode) {
  const auto updates = [](int count) -> Build {
    return [count](Program& p) {
      for (int i = 0; i < count; ++i) {
        const Value weight = p.state({40, 50 + i % 2});
        write(weight->name, weight - tanh(p.in(weight.shape())));
      }
    };
  };
  expect_right(updates(11));
  const plan::Plan many = plan_of(updates(40));
  EXPECT_EQ(variant_of(many).launches.size(), 1);
  EXPECT_LT(many.code.size(), 3 * plan_of(updates(2)).code.size());
}

TEST(SharedLaunches, UnequalPartsMakeNoHugeKernel) {
  const plan::Plan plan = plan_of([](Program& p) {
    for (int i = 0; i < 120; ++i) {
      Value x = p.in({8 + i});
      for (int step = 0; step < 7; ++step) x = tanh(x * (x - step)) * (step + 2.0);
      p.out({x});
    }
  });
  EXPECT_GT(variant_of(plan).launches.size(), 2);
  EXPECT_LT(variant_of(plan).launches.size(), 8);
}

TEST(SortedScatters, EveryKindKeepsItsMeaning) {
  struct Sizes {
    int64_t terms;
    int64_t results;
    int64_t row;
  };
  for (const OpDef* kind : {&kScatterAdd, &kScatterSet, &kScatterMax}) {
    for (const auto& [terms, results, row] : {Sizes{4099, 5000, 4}, {4200, 3, 1}, {4096, 70, 5}}) {
      const std::string kernels = expect_right([&](Program& p) {
        Tensor index;
        index.type = {DType::i64, {terms}};
        Random random(terms, "index");
        for (int64_t i = 0; i < terms; ++i)
          index.elements.push_back({.integer = static_cast<int64_t>(random.below(results + 4)) - 2});
        const Value table = p.state({results, row});
        const Value places = broadcast(tensor(table.builder(), index), {terms, row}, {0});
        write(table->name, scatter(*kind, table, places, p.in({terms, row}), 0));
      });
      EXPECT_NE(kernels.find("scatter.order"), std::string::npos);
    }
  }
}

/// Runs every block of every launch, with seeded destinations, and counts what the warps execute.
uint64_t scatter_instructions(int64_t terms, int64_t results, int64_t row) {
  const plan::Plan plan = plan_of([&](Program& p) {
    const Value index = broadcast(p.in({terms}, DType::i32), {terms, row}, {0});
    const Value table = p.in({results, row});
    p.out({scatter(kScatterAdd, table, index, p.in({terms, row}), 0)});
  });
  std::map<int64_t, std::vector<uint32_t>> words;
  Random random(0, "destinations");
  for (int64_t id = 0; const plan::Buffer& buffer : variant_of(plan).buffers) {
    for (uint32_t& word : words[id++] = std::vector<uint32_t>(buffer.bytes / 4))
      word = buffer.name == "x0" ? random.below(results) : 0;
  }
  simulator::SparseDevice device(plan);
  uint64_t total = 0;
  for (const plan::Launch& planned : variant_of(plan).launches) {
    simulator::SparseLaunch launch(device, plan, planned);
    const auto for_each_word = [&](plan::Access skipped, const auto& visit) {
      for (size_t i = 0; i < planned.arguments.size(); ++i) {
        std::vector<uint32_t>& own = words[planned.arguments[i].buffer];
        for (size_t at = 0; at < own.size() && planned.arguments[i].access != skipped; ++at)
          visit(i, at, own[at]);
      }
    };
    for_each_word(plan::Access::write, [&](size_t i, size_t at, uint32_t word) { launch.set(i, at, word); });
    std::vector<uint64_t> blocks(launch.blocks());
    std::iota(blocks.begin(), blocks.end(), 0);
    simulator::Counters counters(launch.kernel());
    launch.run(blocks, simulator::kNoInstructionLimit, &counters);
    total += counters.total().executions;
    for_each_word(plan::Access::read,
                  [&](size_t i, size_t at, uint32_t& word) { word = launch.get<uint32_t>(i, at); });
  }
  return total;
}

TEST(SortedScatters, TwiceTheUpdatesAndDestinationsTakeTwiceTheInstructions) {
  for (const int64_t row : {1, 32}) {
    uint64_t before = 0;
    for (int64_t terms = 4096; terms <= 32'768; terms *= 2) {
      const uint64_t now = scatter_instructions(terms, terms / 7, row);
      std::cout << terms << " updates of " << row << ": " << now << " instructions\n";
      EXPECT_TRUE(before == 0 || static_cast<double>(now) <= 2.4 * static_cast<double>(before));
      before = now;
    }
  }
}

}  // namespace
}  // namespace gradplan::test

// What decides a kernel's code is in its identity, and what is for people is not.

#include "codegen/kernel/identity.h"

#include <gtest/gtest.h>

#include <set>

#include "ir/ops.h"
#include "ir/regions.h"
#include "ir/text/text.h"
#include "tests/unit/codegen/differential.h"
#include "tests/unit/codegen/random_program.h"

namespace gradplan::codegen {
namespace {

using Change = std::function<void(Program&, Kernel&)>;

/// Of a product, after the change.
std::string identity_after(const Change& change) {
  Program program;
  Stage stage{.label = "dot", .kind = Contraction{.tile = RegisterTile{.vector_axis = 0, .lanes = 8}}};
  const Index row = program.add_axis(stage, {8});
  const Index term = program.add_axis(stage, {4, true});
  const BufferId operand = program.add_temporary("x", {DType::f32, {8, 4}}, {});
  const BufferId result = program.add_temporary("y", {DType::f32, {8}}, {});
  const Expr* load = program.load(operand, {row, term});
  stage.stores.push_back({result, {row}, program.pool.apply(ir::kMul, DType::f32, {load, load}), &ir::kAdd});
  Kernel kernel{.stages = {stage}};
  change(program, kernel);
  return code_identity(program, kernel);
}

auto& tile_of(Kernel& kernel) { return kernel.stages[0].as<Contraction>()->tile; }

TEST(Identity, DiffersWithAnythingThatCodeDependsOn) {
  const auto storing = [](double real) {
    return [=](Program& p, Kernel& k) {
      k.stages[0].stores[0].value = p.pool.constant(DType::f32, {.real = real});
    };
  };
  const std::vector<Change> changes{[](Program&, Kernel&) {},
                                    [](Program&, Kernel& k) { std::get<RegisterTile>(tile_of(k)).lanes = 4; },
                                    [](Program&, Kernel& k) { tile_of(k) = BlockProduct{}; },
                                    [](Program&, Kernel& k) { tile_of(k) = BlockProduct{.row_factor = 1}; },
                                    [](Program&, Kernel& k) { k.stages[0].kind = LoopNest{}; },
                                    [](Program&, Kernel& k) { k.stages[0].stores[0].combine = &ir::kMul; },
                                    [](Program&, Kernel& k) { k.stages[0].stores[0].buffer = 0; },
                                    [](Program&, Kernel& k) { k.stages[0].block_shape = {8, 4}; },
                                    [](Program&, Kernel& k) { k.threads = 32; },
                                    [](Program& p, Kernel&) { p.buffers[0].strides = {1, 8}; },
                                    [](Program& p, Kernel&) { p.buffers[1].is_scratch = true; },
                                    storing(0.0),
                                    storing(-0.0)};
  std::set<std::string> identities;
  for (const Change& change : changes) identities.insert(identity_after(change));
  EXPECT_EQ(identities.size(), changes.size());
}

TEST(Identity, IgnoresNamesLinesAndPlaces) {
  EXPECT_EQ(identity_after([](Program&, Kernel&) {}), identity_after([](Program& program, Kernel& kernel) {
              kernel.stages[0].label = "conv";
              kernel.stages[0].origin = {"model.py", 7};
              program.buffers[0].name = "weight";
              program.buffers[0].space = plan::Space::state;
            }));
}

TEST(Identity, NoSourceLineSteersThePlansCode) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const std::string text =
        test::random_program(seed, seed % 3 == 0 ? test::Family::convolutions : test::Family::ordinary);
    for (const char* arch : {"x86-64-v3", "sm_80"}) {
      const driver::Compiler compiler({.arch = arch});
      ir::Module on_one_line = ir::parse(text, "test.gpir");
      for (ir::Op* op : ir::all_ops(on_one_line.functions[0]->body)) op->location = {"other.py", 1};
      EXPECT_TRUE(compiler.compile(std::move(on_one_line)).code ==
                  compiler.compile(ir::parse(text, "test.gpir")).code)
          << arch << ", seed " << seed;
    }
  }
}

}  // namespace
}  // namespace gradplan::codegen

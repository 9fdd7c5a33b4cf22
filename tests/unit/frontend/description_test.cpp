// The structure of the module that a description becomes. tests/python compares its values with PyTorch's.

#include "frontend/json/description.h"

#include <gtest/gtest.h>

#include <cmath>

#include "ir/ops.h"
#include "ir/text/text.h"

namespace gradplan::frontend {
namespace {

using Names = std::vector<std::string>;

constexpr std::string_view kClassifier = R"({
  "format": 1,
  "sizes": {"batch": 8, "side": 5, "width": 3},
  "inputs": {"label": "u8[batch]", "image": "f32[batch,2,side,side]", "scale": "f32"},
  "graph": [
    {"name": "c1", "op": "conv2d", "args": ["image"], "out_channels": "2*width", "kernel_size": 3},
    {"op": "batch_norm"},
    {"op": "dropout"},
    {"op": "mean", "dim": [2, 3]},
    {"name": "logits", "op": "linear", "out_features": 10},
    {"name": "loss", "op": "cross_entropy", "args": ["logits", "label"]},
    {"name": "scaled", "op": "mul", "args": ["c1.bias", "scale"]}
  ],
  "entries": {
    "train": {"minimize": "loss", "optimizer": {"type": "adam", "lr": 0.25}},
    "predict": {"training": false, "outputs": ["logits"]},
    "peek": {"outputs": ["scaled"]}
  }
})";

ir::Module classifier(const SizeOverrides& sizes = {}) {
  return read_description(kClassifier, "m.json", sizes);
}

std::vector<const ir::Op*> ops_of(const ir::Function& function, const ir::OpDef& def) {
  std::vector<const ir::Op*> found;
  for (const auto& op : function.body) {
    if (op->is(def)) found.push_back(op.get());
  }
  return found;
}

Names signatures(const ir::Module& module) {
  Names lines;
  for (const auto& function : module.functions) {
    std::string& line = lines.emplace_back(function->name);
    for (const ir::Op* input : ops_of(*function, ir::kInput)) line += " " + to_string(input->type());
  }
  return lines;
}

TEST(Description, AnEntryTakesOnlyTheInputsThatItNeedsInDeclaredOrder) {
  EXPECT_EQ(signatures(classifier()),
            (Names{"train u8[8] f32[8,2,5,5]", "predict f32[8,2,5,5]", "peek f32[]"}));
}

TEST(Description, AnEntryHasNoEffectsOfNodesThatItDoesNotNeed) {
  const ir::Module module = classifier();
  EXPECT_EQ(ops_of(*module.functions[0], ir::kCheck).size(), 1);
  for (const size_t entry : {1, 2}) {
    EXPECT_TRUE(ops_of(*module.functions[entry], ir::kCheck).empty());
    EXPECT_TRUE(ops_of(*module.functions[entry], ir::kWrite).empty());
  }
}

TEST(Description, EachDistinctShapeIsOneVariantAndTheMainOneIsFirst) {
  EXPECT_EQ(signatures(classifier({{"batch", {4, 2, 4}}, {"side", {7, 6}}})),
            (Names{"train u8[4] f32[4,2,7,7]", "train u8[2] f32[2,2,7,7]", "train u8[4] f32[4,2,6,6]",
                   "train u8[2] f32[2,2,6,6]", "predict f32[4,2,7,7]", "predict f32[2,2,7,7]",
                   "predict f32[4,2,6,6]", "predict f32[2,2,6,6]", "peek f32[]"}));
}

TEST(Description, StateStartsAsInPyTorch) {
  const ir::Module module = classifier();
  const auto uniform = [](double fan_in) {
    return Initializer{Initializer::Kind::uniform, -1 / std::sqrt(fan_in), 1 / std::sqrt(fan_in)};
  };
  const std::vector<StateVariable> expected{
      {"c1.weight", {DType::f32, {6, 2, 3, 3}}, StateRole::parameter, uniform(18)},
      {"c1.bias", {DType::f32, {6}}, StateRole::parameter, uniform(18)},
      {"1.weight", {DType::f32, {6}}, StateRole::parameter, {.a = 1}},
      {"1.bias", {DType::f32, {6}}, StateRole::parameter},
      {"1.running_mean", {DType::f32, {6}}, StateRole::buffer},
      {"1.running_var", {DType::f32, {6}}, StateRole::buffer, {.a = 1}},
      {"1.num_batches_tracked", {DType::i64, {}}, StateRole::buffer},
      {"logits.weight", {DType::f32, {10, 6}}, StateRole::parameter, uniform(6)},
      {"lr", {DType::f32, {}}, StateRole::hyperparameter, {.a = 0.25}},
      {"optimizer.step", {DType::i64, {}}, StateRole::optimizer},
      {"optimizer.c1.bias.exp_avg", {DType::f32, {6}}, StateRole::optimizer},
      {"random.seed", {DType::i64, {}}, StateRole::seed},
      {"random.counter", {DType::i64, {}}, StateRole::counter}};
  for (const StateVariable& variable : expected) {
    const StateVariable* found = module.find_state(variable.name);
    EXPECT_TRUE(found != nullptr && *found == variable) << variable.name;
  }
}

TEST(Description, FreeStateHasItsInitializer) {
  const ir::Module module = read_description(R"({
    "format": 1,
    "parameters": {"zero": "f32[2]",
                   "normal": {"type": "f64[2]", "init": {"type": "normal", "std": 0.5}},
                   "uniform": {"type": "f32", "init": {"type": "uniform", "a": -2}}},
    "buffers": {"count": {"type": "i64", "init": 7}},
    "graph": [],
    "entries": {"show": {"outputs": ["zero"]}}
  })",
                                             "m.json", {});
  EXPECT_EQ(module.state,
            (std::vector<StateVariable>{
                {"zero", {DType::f32, {2}}, StateRole::parameter},
                {"normal", {DType::f64, {2}}, StateRole::parameter, {Initializer::Kind::normal, 0, 0.5}},
                {"uniform", {DType::f32, {}}, StateRole::parameter, {Initializer::Kind::uniform, -2, 1}},
                {"count", {DType::i64, {}}, StateRole::buffer, {.a = 7}}}));
}

TEST(Description, EveryOpHasALocationAndNamedNodesNameTheirValues) {
  const ir::Module module = classifier();
  const ir::Function& train = *module.functions[0];
  for (const auto& op : train.body) {
    EXPECT_TRUE(op->location.file == "m.json" && op->location.line > 0 && !op->location.node.empty())
        << op->def->name;
  }
  EXPECT_EQ(ops_of(train, ir::kCheck).at(0)->location, (Location{"m.json", 11, "loss"}));
  EXPECT_EQ(ops_of(train, ir::kNormalize).at(0)->location, (Location{"m.json", 7, "graph[1] (batch_norm)"}));
  const ir::Op& grad = *ops_of(train, ir::kGrad).at(0);
  EXPECT_EQ(grad.location, (Location{"m.json", 15, "entries.train.optimizer"}));
  EXPECT_EQ(grad.operands[0]->name, "loss");
}

TEST(Description, ItsModuleSurvivesTheTextForm) {
  const std::string text = ir::print(classifier({{"batch", {4, 2}}}));
  EXPECT_EQ(ir::print(ir::parse(text, "m.gpir")), text);
}

}  // namespace
}  // namespace gradplan::frontend

// Text that was printed parses to a module that prints the same and means the same.

#include "codegen/cpu/machine.h"
#include "frontend/json/description.h"
#include "passes/autodiff/differentiate.h"
#include "passes/pipeline.h"
#include "support/file.h"
#include "tests/unit/ir/tensors.h"

namespace gradplan::ir {
namespace {

Module reparsed(const Module& module) {
  const std::string bare = print(module, {.locations = false});
  EXPECT_EQ(print(parse(bare, "bare.gpir"), {.locations = false}), bare);
  const std::string text = print(module);
  Module copy = parse(text, "copy.gpir");
  EXPECT_EQ(print(copy), text);
  EXPECT_EQ(copy.state, module.state);
  return copy;
}

/// The outputs of each function and the state that it leaves, from random values that depend only on names.
NamedTensors meaning(const Module& module) {
  const auto draw = [](const std::string& name, const TensorType& type, double low) {
    std::mt19937_64 random(std::hash<std::string>()(name));
    return random_tensor(type, random, low, 0.9);
  };
  NamedTensors results;
  for (const auto& function : module.functions) {
    NamedTensors state;
    for (const StateVariable& each : module.state)
      state[each.name] = draw(each.name, each.type, each.role == StateRole::parameter ? -0.9 : 0.1);
    NamedTensors inputs;
    for (const auto& op : function->body) {
      if (op->is(kInput))
        inputs[op->attributes.text("name")] = draw(op->attributes.text("name"), op->type(), -0.9);
    }
    for (auto& [name, tensor] : interpret(*function, inputs, state))
      results[function->name + " output " + name] = tensor;
    for (auto& [name, tensor] : state) results[function->name + " state " + name] = tensor;
  }
  return results;
}

void check_after_every_pass(Module module, const passes::TargetTraits& traits) {
  // The interpreter takes no `grad`.
  const auto meaning_in_text = [&] {
    Module copy = reparsed(module);
    passes::differentiate(copy);
    return meaning(copy);
  };
  const NamedTensors expected = meaning_in_text();
  bool is_differentiated = false;
  for (const passes::Pass& pass : passes::pipeline()) {
    SCOPED_TRACE(pass.name);
    passes::run_pass(pass, module, traits);
    is_differentiated |= pass.name == "differentiate";
    const NamedTensors actual = is_differentiated ? meaning(module) : meaning_in_text();
    // Folding rounds constants to f32.
    expect_near(actual, expected, 1e-5);
    if (is_differentiated) expect_near(meaning(reparsed(module)), actual, 0);
  }
}

TEST(RoundTrip, TheExamplesAfterEveryPass) {
  // So low that even these small tensors have their reductions split.
  passes::TargetTraits traits = codegen::cpu::kTraits;
  traits.max_serial_terms = 32;
  for (const std::string name : {"fashion_mnist", "gradient_penalty"}) {
    SCOPED_TRACE(name);
    const std::string path = GRADPLAN_ROOT "/examples/" + name + ".json";
    check_after_every_pass(
        frontend::read_description(map_file(path).text(), path,
                                   {{"batch", {2}}, {"side", {8}}, {"width", {2}}, {"hidden", {4}}}),
        traits);
  }
}

/// A module that uses `name` for everything that can have one, and for several values.
Module named_throughout(const std::string& name) {
  const TensorType type{DType::f32, {2}};
  Module module;
  module.state.push_back({.name = name, .type = type});
  Function& function = module.add_function(name);
  function.sizes[name] = 2;
  Builder builder(function);
  builder.location = {name, 3, name};
  const Value x = input(builder, name, type);
  const Value weight = read(builder, module.state[0]);
  check(input(builder, name + ".1", {DType::u8, {2}}), 3, {}, name);
  Value y = x;
  for (const std::string& hint :
       {name, std::string(), name, name + ".1", std::string("7"), std::string("0")}) {
    y = tanh(y * weight);
    y->name = hint;
  }
  write(name, weight - grad({y}, {weight}, {x})[0]);
  output(name, y);
  output(name + ".2", x);
  return module;
}

TEST(RoundTrip, AwkwardNames) {
  for (const std::string name : {"x", "two words", "\"quoted\"", "back\\slash\\", "line\nbreak\r\n", "0",
                                 "007", "1e5", "18446744073709551616", "inf", "nan", "-1", "// comment", "%x",
                                 "{}", "return", "größe", "\xff", ""}) {
    SCOPED_TRACE(quote(name));
    check_after_every_pass(named_throughout(name), codegen::cpu::kTraits);
  }
  check_after_every_pass(named_throughout(std::string("a\0b", 3)), codegen::cpu::kTraits);
}

TEST(RoundTrip, NumbersKeepEveryBit) {
  for (const double value : {0.1, -0.0, 1.0 / 3, 1e22, 5e-324, 1.7976931348623157e308, 0x1p63, -HUGE_VAL}) {
    Module module;
    Builder builder(module.add_function("f"));
    output("y", input(builder, "x", {DType::f64, {}}) * value);
    const double parsed =
        run(reparsed(module), {{"x", Tensor({DType::f64, {}}, {.real = 1})}}).at("y").elements[0].real;
    EXPECT_EQ(parsed, value);
    EXPECT_EQ(std::signbit(parsed), std::signbit(value));
  }
}

TEST(Reference, NamesEveryOp) {
  const SharedBytes reference = map_file(GRADPLAN_ROOT "/docs/ir.md");
  for (const OpDef* def : all_op_defs())
    EXPECT_NE(reference.text().find(fmt::format("`{}`", def->name)), std::string_view::npos) << def->name;
}

}  // namespace
}  // namespace gradplan::ir

// What ops mean at their edges. Results are compared as text, which tells -0.0 from 0.0 and finds nan equal
// to nan.

#include <limits>

#include "codegen/cpu/machine.h"
#include "ir/axes.h"
#include "passes/pipeline.h"
#include "tests/unit/ir/tensors.h"

namespace gradplan::ir {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();

template <class T>
Tensor vector_of(DType dtype, const std::vector<T>& values) {
  return generate({dtype, {std::ssize(values)}},
                  [&](const Ints& at) { return make_scalar(dtype, values[at[0]]); });
}

Tensor f32(const Reals& values) { return vector_of(DType::f32, values); }
Tensor i64(const Ints& values) { return vector_of(DType::i64, values); }
Tensor i32(const Ints& values) { return vector_of(DType::i32, values); }
Tensor u8(const Ints& values) { return vector_of(DType::u8, values); }
Tensor bools(const Ints& values) { return vector_of(DType::boolean, values); }

std::string spell(const Tensor& tensor) {
  Reals reals;
  Ints integers;
  for (const Scalar element : tensor.elements) {
    reals.push_back(element.real);
    integers.push_back(element.integer);
  }
  return to_string(is_float(tensor.type.dtype) ? Attribute(reals) : Attribute(integers));
}

/// The value of %r, with %a and %b as inputs. The pipeline must not change it.
std::string evaluate(const std::string& body, const Tensor& a, const Tensor& b = f32({0})) {
  Module module = parse_function(fmt::format("%a: {}, %b: {}", to_string(a.type), to_string(b.type)),
                                 body + "\nreturn %r");
  std::string result = spell(run(module, {{"a", a}, {"b", b}}).at("r"));
  passes::run_pipeline(module, codegen::cpu::kTraits);
  EXPECT_EQ(spell(run(module, {{"a", a}, {"b", b}}).at("r")), result) << body;
  return result;
}

TEST(Interpreter, ExtremaPropagateNan) {
  EXPECT_EQ(evaluate("%r = maximum %a, %b", f32({kNan, 1, -kInf}), f32({1, kNan, 2})), "[nan,nan,2.0]");
  EXPECT_EQ(evaluate("%r = minimum %a, %b", f32({kNan, 1, -kInf}), f32({1, kNan, 2})), "[nan,nan,-inf]");
  EXPECT_EQ(evaluate("%r = reduce_max %a {axes = [0]}", f32({1, kNan, 2})), "[nan]");
  EXPECT_EQ(evaluate("%r = reduce_min %a {axes = [0]}", f32({1, kNan, 2})), "[nan]");
  EXPECT_EQ(evaluate("%r = relu %a", f32({kNan, -kInf, kInf})), "[nan,0.0,inf]");
}

TEST(Interpreter, NanIsUnordered) {
  const Tensor a = f32({kNan, 1, 0.0});
  const Tensor b = f32({kNan, kNan, -0.0});
  EXPECT_EQ(evaluate("%r = eq %a, %b", a, b), "[0,0,1]");
  EXPECT_EQ(evaluate("%r = ne %a, %b", a, b), "[1,1,0]");
  EXPECT_EQ(evaluate("%r = lt %a, %b", a, b), "[0,0,0]");
  EXPECT_EQ(evaluate("%r = le %a, %b", a, b), "[0,0,1]");
  EXPECT_EQ(evaluate("%r = sign %a", f32({kNan, -0.0, -kInf, 3})), "[0.0,0.0,-1.0,1.0]");
}

TEST(Interpreter, IntegerDivisionNeverTraps) {
  const Tensor a = i64({7, -7, 7, -7, 5, INT64_MIN});
  const Tensor b = i64({2, 2, -2, -2, 0, -1});
  EXPECT_EQ(evaluate("%r = floor_div %a, %b", a, b), "[3,-4,-4,3,0,-9223372036854775808]");
  EXPECT_EQ(evaluate("%r = fmod %a, %b", a, b), "[1,-1,1,-1,0,0]");
  EXPECT_EQ(evaluate("%r = floor_div %a, %b", i32({INT32_MIN}), i32({-1})), "[-2147483648]");
  EXPECT_EQ(evaluate("%r = fmod %a, %b", f32({-5.5, -4, 1, kInf, 3}), f32({2, 2, 0, 1, kInf})),
            "[-1.5,-0.0,nan,nan,3.0]");
}

TEST(Interpreter, ABadIndexReadsZeroOrIsDropped) {
  const Tensor a = f32({1, 2, 3});
  const Tensor b = i64({2, -1, 3, 2, INT64_MIN, (int64_t{1} << 32) + 1});
  const std::string updates = "%u = tensor {values = [10,20,30,5,50,60.0]} : f32[6]\n";
  EXPECT_EQ(evaluate("%r = gather %a, %b {axis = 0}", a, b), "[3.0,0.0,0.0,3.0,0.0,0.0]");
  EXPECT_EQ(evaluate(updates + "%r = scatter_add %a, %b, %u {axis = 0}", a, b), "[1.0,2.0,18.0]");
  EXPECT_EQ(evaluate(updates + "%r = scatter_set %a, %b, %u {axis = 0}", a, b), "[1.0,2.0,5.0]");
  EXPECT_EQ(evaluate(updates + "%r = scatter_max %a, %b, %u {axis = 0}", a, b), "[1.0,2.0,10.0]");
}

TEST(Interpreter, SortsAreStableAndNanIsTheLargest) {
  const Tensor a = f32({0.0, kNan, -0.0, kInf, -1, kNan, 0.0});
  EXPECT_EQ(evaluate("%r = argsort %a {axis = 0, count = 7, descending = 0}", a), "[4,0,2,6,3,1,5]");
  EXPECT_EQ(evaluate("%r = argsort %a {axis = 0, count = 5, descending = 1}", a), "[1,5,3,0,2]");
}

TEST(Interpreter, CumulativeSumsRunEitherWay) {
  const Tensor a = i32({1, 2, 3, 4, 5, 6});
  EXPECT_EQ(evaluate("%r = cumsum %a {axis = 0, reverse = 0}", a), "[1,3,6,10,15,21]");
  EXPECT_EQ(evaluate("%r = cumsum %a {axis = 0, reverse = 1}", a), "[21,20,18,15,11,6]");
}

TEST(Interpreter, LongCumulativeSumsAreCounts) {
  for (const int64_t size : {257, 4096, 5003}) {
    Ints counts = axis_range(1, size + 1);
    EXPECT_EQ(evaluate("%r = cumsum %a {axis = 0, reverse = 0}", i64(Ints(size, 1))),
              to_string(Attribute(counts)));
    std::ranges::reverse(counts);
    EXPECT_EQ(evaluate("%r = cumsum %a {axis = 0, reverse = 1}", i64(Ints(size, 1))),
              to_string(Attribute(counts)));
  }
}

TEST(Interpreter, AQueryThatSeesNoKeyGivesZero) {
  const std::string column = "%x = reshape %a : f32[2,1]\n%m = reshape %b : f32[2,2]\n";
  EXPECT_EQ(evaluate(column + "%r = attention %x, %x, %x, %m {causal = 1, scale = 0.0}", f32({2, 4}),
                     f32({-kInf, 0, 0, 0})),
            "[0.0,3.0]");
}

TEST(Interpreter, FloatsFollowIeee) {
  EXPECT_EQ(evaluate("%r = div %a, %b", f32({1, 1, 0}), f32({0.0, -0.0, 0})), "[inf,-inf,nan]");
  EXPECT_EQ(evaluate("%r = mul %a, 0.0", f32({kInf, -1})), "[nan,-0.0]");
  EXPECT_EQ(evaluate("%r = add %a, 0.0", f32({-0.0})), "[0.0]");
  EXPECT_EQ(evaluate("%r = sub %a, 0.0", f32({-0.0})), "[-0.0]");
  EXPECT_EQ(evaluate("%r = log %a", f32({0, -1})), "[-inf,nan]");
  EXPECT_EQ(evaluate("%r = pow %a, 0.0", f32({0, kNan})), "[1.0,1.0]");
  EXPECT_EQ(evaluate("%r = floor %a", f32({-0.5, 1.5})), "[-1.0,1.0]");
}

TEST(Interpreter, SelectIgnoresTheOtherChoice) {
  EXPECT_EQ(evaluate("%r = select %b, %a, 2.0", f32({1, kNan}), bools({1, 0})), "[1.0,2.0]");
}

TEST(Interpreter, TheFirstOfATieWinsAndSoDoesNan) {
  EXPECT_EQ(evaluate("%r = argmax %a {axis = 0}", f32({1, 3, 3})), "[1]");
  EXPECT_EQ(evaluate("%r = argmax %a {axis = 0}", f32({kInf, kNan, kNan})), "[1]");
  EXPECT_EQ(evaluate("%r = argmax %a {axis = 0}", f32({-kInf, -kInf})), "[0]");
  EXPECT_EQ(evaluate("%r = argmax %a {axis = 0}", u8({1, 200, 200})), "[1]");
  const std::string pool = " = max_pool %a {size = [2], stride = [2], dilation = [1]}";
  EXPECT_EQ(evaluate("%r, %tap" + pool, f32({2, 2, 1, kNan, 1, 2})), "[2.0,nan,2.0]");
  EXPECT_EQ(evaluate("%largest, %r" + pool, f32({2, 2, 1, kNan, 1, 2})), "[0,1,1]");
}

TEST(Interpreter, CompositesDoNotOverflow) {
  EXPECT_EQ(evaluate("%r = softmax %a {axis = 0}", f32({1e4, 1e4, -kInf})), "[0.5,0.5,0.0]");
  EXPECT_EQ(evaluate("%r = log_softmax %a {axis = 0}", f32({1e4, 0})), "[0.0,-10000.0]");
  EXPECT_EQ(evaluate("%r = softplus %a", f32({1e4, -1e4})), "[10000.0,0.0]");
  EXPECT_EQ(evaluate("%r = logistic %a", f32({1e4, -1e4})), "[1.0,0.0]");
  EXPECT_EQ(evaluate("%mean, %r = moments %a {axes = [0]}", f32({1e12 - 1, 1e12 + 1})), "[1.0]");
}

TEST(Interpreter, ALabelThatNamesNoClassHasNoLoss) {
  EXPECT_EQ(evaluate("%logits = broadcast %a {axes = [1]} : f32[4,2]\n"
                     "%loss = cross_entropy %logits, %b {axis = 1}\n%r = abs %loss",
                     f32({1e4, 0}), i64({1, 2, -100, (int64_t{1} << 32) + 1})),
            "[10000.0,0.0,0.0,0.0]");
}

TEST(Interpreter, IntegersWrap) {
  EXPECT_EQ(evaluate("%r = add %a, 1", u8({255})), "[0]");
  EXPECT_EQ(evaluate("%r = neg %a", u8({1})), "[255]");
  EXPECT_EQ(evaluate("%r = add %a, 1", i32({INT32_MAX})), "[-2147483648]");
  EXPECT_EQ(evaluate("%r = mul %a, %a", i32({65536})), "[0]");
  EXPECT_EQ(evaluate("%r = sub %a, 1", i64({INT64_MIN})), "[9223372036854775807]");
  EXPECT_EQ(evaluate("%r = abs %a", i64({INT64_MIN})), "[-9223372036854775808]");
  EXPECT_EQ(evaluate("%r = reduce_sum %a {axes = [0]}", u8({200, 100})), "[44]");
}

TEST(Interpreter, LargeIntegersAreExact) {
  EXPECT_EQ(evaluate("%r = eq %a, 9007199254740993", i64({9007199254740992, 9007199254740993})), "[0,1]");
}

TEST(Interpreter, ShiftsAreLogicalAndCountModuloTheWidth) {
  EXPECT_EQ(evaluate("%r = shift_right %a, %b", i32({-1, -1, 8}), i32({28, 32, 33})), "[15,-1,4]");
  EXPECT_EQ(evaluate("%r = shift_left %a, %b", u8({129, 1, 1}), u8({1, 8, 255})), "[2,1,128]");
  EXPECT_EQ(evaluate("%r = shift_right %a, 63", i64({-1})), "[1]");
}

TEST(Interpreter, NotIsLogicalOnlyForBool) {
  EXPECT_EQ(evaluate("%r = not %a", bools({0, 1})), "[1,0]");
  EXPECT_EQ(evaluate("%r = not %a", u8({0, 1})), "[255,254]");
}

TEST(Interpreter, ConversionsTruncateSaturateThenWrap) {
  EXPECT_EQ(evaluate("%r = convert %a : i64[5]", f32({1.9, -1.9, kNan, kInf, -1e30})),
            "[1,-1,0,9223372036854775807,-9223372036854775808]");
  EXPECT_EQ(evaluate("%r = convert %a : u8[3]", f32({257.5, -1, kInf})), "[1,255,255]");
  EXPECT_EQ(evaluate("%r = convert %a : i32[1]", i64({(int64_t{1} << 32) + 5})), "[5]");
  EXPECT_EQ(evaluate("%r = convert %a : bool[4]", f32({0, -0.0, 0.5, kNan})), "[0,0,1,1]");
  EXPECT_EQ(evaluate("%r = convert %a : bool[1]", i32({256})), "[1]");
  EXPECT_EQ(evaluate("%r = convert %a : f32[1]", u8({255})), "[255.0]");
}

TEST(Interpreter, MovesElements) {
  EXPECT_EQ(evaluate("%r = pad %a {low = [1], high = [2], interior = [1], value = 9.0}", u8({1, 2})),
            "[9,1,9,2,9,9]");
  EXPECT_EQ(
      evaluate("%r = window %a {axis = 0, size = 2, stride = 3, dilation = 2}", u8({0, 1, 2, 3, 4, 5, 6})),
      "[0,2,3,5]");
}

TEST(Interpreter, AFailedCheckLeavesTheStateAsItWas) {
  Module module = parse(R"(gpir 1
    state counter @calls: i64[1] = constant(0)
    func @f(%label: i64[3]) {
      %calls = read {state = "calls"} : i64[1]
      %next = add %calls, 1
      write %next {state = "calls"}
      check %label {limit = 10, ignored = [-100], subject = "label"}
    })",
                        "test.gpir");
  for (int round = 0; round < 2; ++round, passes::run_pipeline(module, codegen::cpu::kTraits)) {
    NamedTensors state{{"calls", i64({0})}};
    interpret(*module.functions[0], {{"label", i64({0, -100, 9})}}, state);
    try {
      interpret(*module.functions[0], {{"label", i64({-100, 10, -1})}}, state);
      ADD_FAILURE() << "the label was accepted";
    } catch (const UserError& error) {
      EXPECT_STREQ(error.what(),
                   "test.gpir:7: label 10 at position 1 is out of range: it must be from 0 to 9");
    }
    EXPECT_EQ(spell(state["calls"]), "[1]");
  }
}

TEST(Interpreter, RefusesAMissingOrMistypedInput) {
  const Module module = parse_function("%a: f32[2]", "return %a");
  EXPECT_THROW(run(module, {}), UserError);
  EXPECT_THROW(run(module, {{"a", f32({1})}}), UserError);
}

}  // namespace
}  // namespace gradplan::ir

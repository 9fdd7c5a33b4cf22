#include "codegen/llvm/math.h"

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/Module.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numbers>
#include <random>

#include "tests/unit/codegen/running.h"

namespace gradplan::codegen {
namespace {

using Exact = long double;

struct MathFunction {
  std::string name;
  llvm::Value* (*emit)(llvm::IRBuilderBase&, llvm::Value* x, llvm::Value* y);
  Exact (*reference)(Exact x, Exact y);
  double f32_ulps;  ///< The bounds that docs/numerics.md states.
  double f64_ulps;

  bool is_periodic() const { return name == "sin" || name == "cos"; }
};

void PrintTo(const MathFunction& function, std::ostream* stream) { *stream << function.name; }

template <auto emit, Exact (*reference)(Exact)>
MathFunction unary(const char* name, double f32_ulps, double f64_ulps) {
  return {name, [](llvm::IRBuilderBase& builder, llvm::Value* x, llvm::Value*) { return emit(builder, x); },
          [](Exact x, Exact) { return reference(x); }, f32_ulps, f64_ulps};
}

Exact logistic(Exact x) { return 1 / (1 + std::exp(-x)); }

const std::vector<MathFunction> kFunctions{
    unary<emit_exp, expl>("exp", 1.0, 1.0),    unary<emit_expm1, expm1l>("expm1", 2.0, 2.0),
    unary<emit_log, logl>("log", 1.5, 1.5),    unary<emit_log1p, log1pl>("log1p", 2.0, 2.0),
    unary<emit_tanh, tanhl>("tanh", 3.0, 3.0), unary<emit_logistic, logistic>("logistic", 2.5, 2.5),
    unary<emit_erf, erfl>("erf", 1.5, 1.5),    unary<emit_sin, sinl>("sin", 2.0, 2.5),
    unary<emit_cos, cosl>("cos", 2.0, 2.5),    {"pow", emit_pow, powl, 0.51, 1.0},
};

/// A module with the function `apply(x, y, result)`, on one vector of `width` lanes.
template <class T>
std::unique_ptr<llvm::Module> build(const Backend& backend, llvm::LLVMContext& context,
                                    const MathFunction& function, int width) {
  auto module = backend.new_module(context);
  llvm::IRBuilder<> builder(context);
  builder.setFastMathFlags(llvm::FastMathFlags::getFast());  // The emitters must not inherit these.
  llvm::Type* type = llvm::Type::getScalarTy<T>(context);
  if (width > 1) type = llvm::FixedVectorType::get(type, width);
  llvm::Type* pointer = builder.getPtrTy();
  auto* apply =
      llvm::Function::Create(llvm::FunctionType::get(builder.getVoidTy(), {pointer, pointer, pointer}, false),
                             llvm::Function::ExternalLinkage, "apply", *module);
  backend.prepare_function(*apply);
  if (module->getTargetTriple().isNVPTX()) apply->setCallingConv(llvm::CallingConv::PTX_Kernel);
  builder.SetInsertPoint(llvm::BasicBlock::Create(context, "", apply));
  const llvm::Align align(sizeof(T));
  llvm::Value* x = builder.CreateAlignedLoad(type, apply->getArg(0), align);
  llvm::Value* y = builder.CreateAlignedLoad(type, apply->getArg(1), align);
  builder.CreateAlignedStore(function.emit(builder, x, y), apply->getArg(2), align);
  builder.CreateRetVoid();
  backend.optimize(*module);
  return module;
}

template <class T>
struct Points {
  std::vector<T> x;
  std::vector<T> y;

  void add(Exact first, Exact second = 0) {
    x.push_back(static_cast<T>(first));
    y.push_back(static_cast<T>(second));
  }
};

template <class T>
std::vector<T> evaluate(const MathFunction& function, const Backend& backend, int width, Points<T> points) {
  llvm::LLVMContext context;
  const MappedBlob blob(cpu::link_blob(backend.object_file(*build<T>(backend, context, function, width))));
  auto* apply = blob.function<void(const T*, const T*, T*)>("apply");
  const int64_t count = std::ssize(points.x);
  while (points.x.size() % width != 0) points.add(0);
  std::vector<T> results(points.x.size());
  for (int64_t i = 0; i < count; i += width) apply(&points.x[i], &points.y[i], &results[i]);
  results.resize(count);
  return results;
}

/// Values where a function or its algorithm changes course, with their neighbours and their negatives.
template <class T>
std::vector<T> special_values() {
  using Limits = std::numeric_limits<T>;
  const T integers_end = 2 / Limits::epsilon();
  std::vector<T> values{Limits::quiet_NaN()};
  for (const T value : std::initializer_list<T>{0,
                                                Limits::min(),
                                                Limits::epsilon() / 4,
                                                0.5,
                                                1,
                                                std::numbers::sqrt2_v<T>,
                                                2,
                                                3,
                                                4,
                                                6,
                                                10,
                                                0x1p16,
                                                0x1p45,
                                                integers_end / 2,
                                                integers_end,
                                                Limits::max(),
                                                std::log(Limits::max()),
                                                std::log(Limits::min()),
                                                std::log(Limits::denorm_min()),
                                                std::log(Limits::denorm_min()) - std::numbers::ln2_v<T>}) {
    for (const T near : {value, std::nextafter(value, T{0}), std::nextafter(value, Limits::infinity())}) {
      values.insert(values.end(), {near, -near});
    }
  }
  return values;
}

/// The sweeps have this many points each. Set GRADPLAN_MATH_POINTS for more.
int64_t sweep_points() {
  const char* text = std::getenv("GRADPLAN_MATH_POINTS");
  return text != nullptr ? std::stoll(text) : 50'000;
}

template <class T>
Points<T> test_points(const MathFunction& function) {
  using Limits = std::numeric_limits<T>;
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const bool is_pow = function.name == "pow";
  Points<T> points;
  for (const T x : special_values<T>()) {
    for (const T y : is_pow ? special_values<T>() : std::vector<T>{0}) points.add(x, y);
  }
  // The float and the double that come closest to a multiple of pi / 2.
  if (function.is_periodic())
    points.add(sizeof(T) == 4 ? std::ldexp(16367173.0, 72) : std::ldexp(6381956970095103.0, 797));

  std::mt19937_64 random(1);
  const auto uniform = [&](Exact low, Exact high) {
    return low + (high - low) * std::ldexp(static_cast<Exact>(random()), -64);
  };
  const Exact lowest_log = std::log(Exact{Limits::denorm_min()}) - 2;
  const Exact highest_log = std::log(Exact{Limits::max()}) + 2;
  const int64_t count = sweep_points();
  const Word stride = (std::numeric_limits<Word>::max() / count) | 1;
  for (int64_t i = 0; i < count; ++i) {
    const T any = std::bit_cast<T>(static_cast<Word>(i * stride));
    const Exact moderate = std::exp2(uniform(-8, 5)) * (i % 2 == 0 ? 1 : -1);
    if (is_pow) {
      // The exponents spread the results from underflow to overflow.
      points.add(any, uniform(lowest_log, highest_log) / std::log(std::abs(any)));
      const auto near_one = static_cast<T>(1 + moderate / 32);
      points.add(near_one, uniform(lowest_log, highest_log) / std::log(near_one));
      points.add(moderate, std::round(uniform(-20, 20)));
      continue;
    }
    points.add(any);
    points.add(moderate);
    if (function.is_periodic()) {
      const Exact quarter_turns = std::round(std::exp2(uniform(0, 62)));
      points.add(quarter_turns * std::numbers::pi_v<Exact> / 2);
    } else {
      points.add(uniform(lowest_log, highest_log));
    }
  }
  return points;
}

template <class T>
bool same(T a, T b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

/// The error in units of the last place of the exact result. Infinite for a wrong sign, NaN, infinity or
/// exact zero.
template <class T>
Exact ulps(T result, Exact exact) {
  using Limits = std::numeric_limits<T>;
  const auto rounded = static_cast<T>(exact);
  if (!std::isfinite(rounded) || !std::isfinite(result) || exact == 0 ||
      std::signbit(result) != std::signbit(exact)) {
    return same(result, rounded) ? 0 : Limits::infinity();
  }
  const int exponent = std::max(std::ilogb(exact) + 1, Limits::min_exponent);
  return std::ldexp(std::abs(result - exact), Limits::digits - exponent);
}

template <class T>
void check_accuracy(const MathFunction& function, double bound) {
  const Points<T> points = test_points<T>(function);
  const std::vector<T> results = evaluate(function, cpu::make_backend("x86-64-v3"), 1, points);
  Exact worst = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    const T x = points.x[i];
    if (function.is_periodic() && std::isfinite(x)) {
      ASSERT_LE(std::abs(results[i]), 1) << x;
    }
    const Exact exact = function.reference(x, points.y[i]);
    worst = std::max(worst, ulps(results[i], exact));
    ASSERT_LE(worst, bound) << fmt::format("x = {}, y = {}: {}, not {}", x, points.y[i], results[i], exact);
  }
  fmt::print("{:8} f{}: {:.2f} ULP\n", function.name, 8 * sizeof(T), worst);

  for (const std::string& arch : runnable_archs()) {
    const Backend backend = cpu::make_backend(arch);
    for (const int width : {3, static_cast<int>(cpu::find_arch(arch).vector_bytes / sizeof(T))}) {
      EXPECT_TRUE(std::ranges::equal(evaluate(function, backend, width, points), results, same<T>))
          << width << " lanes on " << arch;
    }
  }
}

template <class T>
std::string ptx_of(const MathFunction& function, int width) {
  const Backend backend = cuda::make_backend("sm_80");
  llvm::LLVMContext context;
  return backend.assembly(*build<T>(backend, context, function, width));
}

class Math : public testing::TestWithParam<MathFunction> {};

TEST_P(Math, F32IsAccurateAndTheSameAtEveryWidth) { check_accuracy<float>(GetParam(), GetParam().f32_ulps); }
TEST_P(Math, F64IsAccurateAndTheSameAtEveryWidth) { check_accuracy<double>(GetParam(), GetParam().f64_ulps); }

TEST_P(Math, PtxIsInlineAndCorrectlyRounded) {
  for (const std::string& ptx : {ptx_of<float>(GetParam(), 4), ptx_of<double>(GetParam(), 1)}) {
    // ptxas may fuse an add or a mul that names no rounding.
    for (const char* banned : {"call", ".approx", ".full", ".ftz", "add.f", "sub.f", "mul.f"}) {
      EXPECT_EQ(ptx.find(banned), std::string::npos) << banned << " in\n" << ptx;
    }
    EXPECT_EQ(ptx.find("bra") != std::string::npos, GetParam().is_periodic()) << ptx;
  }
}

TEST_P(Math, PtxAssembles) {
  if (kPtxas.empty()) GTEST_SKIP() << "the build found no CUDA toolkit";
  EXPECT_TRUE(ptxas_accepts(ptx_of<float>(GetParam(), 4), "sm_80"));
  EXPECT_TRUE(ptxas_accepts(ptx_of<double>(GetParam(), 1), "sm_90"));
}

INSTANTIATE_TEST_SUITE_P(, Math, testing::ValuesIn(kFunctions), testing::PrintToStringParamName());

template <class T>
void check_exact_powers() {
  Points<T> points;
  std::vector<T> expected;
  for (int base = 2; base < 300; ++base) {
    int exponent = 1;
    for (int64_t power = base; power < int64_t{1} << std::numeric_limits<T>::digits;
         power *= base, ++exponent) {
      points.add(base, exponent);
      expected.push_back(static_cast<T>(power));
    }
    points.add(base * base, 0.5);
    expected.push_back(static_cast<T>(base));
  }
  EXPECT_EQ(evaluate(kFunctions.back(), cpu::make_backend(cpu::host_arch()), 4, points), expected);
}

TEST(Pow, SmallIntegerResultsAreExact) {
  check_exact_powers<float>();
  check_exact_powers<double>();
}

}  // namespace
}  // namespace gradplan::codegen

// PTX that real compilers made, so that the interpreter cannot share a misunderstanding with its tests.

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "tests/simulator/kernels/scalar_code.h"
#include "tests/simulator/machine.h"

namespace gradplan::simulator {
namespace {

constexpr int kThreads = 128;

std::string toolkit_ptx() { return read_text(PTX_DIRECTORY "/toolkit.ptx"); }

/// Small whole numbers, whose sums are exact in any order.
template <class T>
std::vector<T> whole_numbers(size_t count) {
  std::mt19937 random(1);
  std::vector<T> values(count);
  for (T& value : values) value = static_cast<T>(static_cast<int>(random() % 2001) - 1000);
  return values;
}

template <class T>
std::vector<T> run_toolkit(const std::string& kernel, const std::vector<T>& input, size_t output_count,
                           const std::string& text = toolkit_ptx()) {
  Machine machine;
  const uint64_t output = machine.memory.allocate(output_count * sizeof(T));
  machine.run(text, kernel, shape(input.size() / kThreads, kThreads), {machine.upload(input), output});
  return machine.download<T>(output);
}

template <class T>
void expect_sums(const std::string& kernel, int count) {
  const std::vector<T> input = whole_numbers<T>(2 * kThreads);
  const auto sum = [&](int first) { return std::accumulate(&input[first], &input[first] + count, T{0}); };
  EXPECT_EQ(run_toolkit(kernel, input, 2), (std::vector{sum(0), sum(kThreads)})) << kernel;
}

template <class T>
void expect_scan(const std::string& kernel) {
  const std::vector<T> input = whole_numbers<T>(kThreads);
  std::vector<T> expected(kThreads);
  std::exclusive_scan(input.begin(), input.end(), expected.begin(), T{0});
  EXPECT_EQ(run_toolkit(kernel, input, kThreads), expected) << kernel;
}

// The toolkit's documented errors for these functions are at most 4 units in the last place.
template <class T>
void expect_math(const std::string& kernel) {
  std::vector<T> input(kThreads);
  for (int i = 0; i < kThreads; ++i)
    input[i] = static_cast<T>(i % 2 == 0 ? 0.01 * std::pow(1.06, i) : -0.037 * i);
  input[0] = 1e-30;
  const std::vector<T> output = run_toolkit(kernel, input, 7 * kThreads);
  const T* actual = output.data();
  for (const long double x : input) {
    for (const long double expected :
         {std::exp(x), std::log(std::abs(x)), std::tanh(x), std::erf(x), std::sin(x * 1048576),
          std::pow(std::abs(x), x), 1 / std::sqrt(std::abs(x))}) {
      EXPECT_LE(std::abs(*actual - expected), 4 * std::numeric_limits<T>::epsilon() * std::abs(expected))
          << kernel << " result " << (actual - output.data()) % 7 << " at " << x;
      ++actual;
    }
  }
}

TEST(Cub, BlockReduce) {
  expect_sums<int>("sum_i32", kThreads);
  expect_sums<float>("sum_100_f32", 100);
  expect_sums<double>("sum_100_f64", 100);
}

TEST(Cub, BlockScan) {
  expect_scan<int>("scan_i32");
  expect_scan<double>("scan_f64");
}

TEST(Cub, BlockRadixSort) {
  std::vector<int> keys = whole_numbers<int>(2 * kThreads);
  Machine machine;
  const uint64_t data = machine.upload(keys);
  machine.run(toolkit_ptx(), "sort_i32", shape(1, kThreads), {data});
  std::ranges::sort(keys);
  EXPECT_EQ(machine.download<int>(data), keys);
}

TEST(Cub, EachRemovedBarrierIsCaught) {
  const std::string text = toolkit_ptx();
  const size_t start = text.find(".entry scan_i32");
  int removed = 0;
  for (size_t at = text.find("bar.sync", start); at < text.find(".entry", start + 1);
       at = text.find("bar.sync", at + 1)) {
    const std::string broken = std::string(text).insert(at, "//");
    EXPECT_THROW(run_toolkit("scan_i32", whole_numbers<int>(kThreads), kThreads, broken), Fault);
    ++removed;
  }
  EXPECT_GT(removed, 0);
}

TEST(ToolkitMath, AgreesWithTheHost) {
  expect_math<float>("math_f32");
  expect_math<double>("math_f64");
}

TEST(LlvmScalarCode, GivesTheSameBitsAsTheHost) {
  using scalar_code::kResultCount;
  using scalar_code::Word;
  std::vector<Word> values{0,          1,          3,          0x7f,     0x80,         0x8000,
                           0x7fffffff, 0x80000000, 0xffffffff, ~Word{0}, Word{1} << 63};
  for (const double value :
       {0.5, -2.5, 1.0 / 3, 123456.5, 1e18, 1e-40, std::numeric_limits<double>::infinity()}) {
    values.push_back(std::bit_cast<Word>(value));
    values.push_back(std::bit_cast<uint32_t>(static_cast<float>(value)));
  }
  std::mt19937_64 random(1);
  while (values.size() < 40) values.push_back(random());

  const size_t count = values.size();
  std::vector<Word> expected(count * count * kResultCount);
  for (size_t pair = 0; pair < count * count; ++pair) {
    scalar_code::all_results(values[pair / count], values[pair % count], &expected[pair * kResultCount]);
  }
  for (const std::string target : {"sm_80", "sm_90"}) {
    Machine machine;
    const uint64_t out = machine.upload(std::vector<Word>(expected.size()));
    machine.run(read_text(PTX_DIRECTORY "/scalar_code_" + target + ".ptx"), "all_pairs", shape(count, count),
                {machine.upload(values), out});
    const std::vector<Word> actual = machine.download<Word>(out);
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_EQ(actual[i], expected[i])
          << target << " result " << i % kResultCount << " of " << std::hex
          << values[i / kResultCount / count] << " and " << values[i / kResultCount % count];
    }
  }
}

}  // namespace
}  // namespace gradplan::simulator

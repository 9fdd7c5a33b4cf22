// CUTLASS's kernels pin the layouts of mma and ldmatrix and the rules of cp.async. Faults are planted in
// their text.

#include <bit>
#include <cmath>
#include <functional>
#include <random>
#include <ranges>

#include "tests/simulator/machine.h"

namespace gradplan::simulator {
namespace {

// No size fills its last tile.
constexpr int kM = 72;
constexpr int kN = 56;
constexpr int kK = 104;
constexpr uint32_t kSharedBytes = 3 * 2 * 64 * 64;

const std::string kPlain = "bf16_rows_by_columns";
const std::string kTransposed = "bf16_columns_by_rows";
const std::string kTf32 = "tf32_rows_by_columns";

std::string cutlass_ptx() { return read_text(PTX_DIRECTORY "/cutlass.ptx"); }

std::vector<float> random_values(size_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random()) / 0x1p31F - 1;
  return values;
}

/// A kernel's operand, and the values that the tensor cores see.
struct Operand {
  Operand(Machine& machine, size_t count, uint32_t seed, bool is_tf32) : seen(random_values(count, seed)) {
    std::vector<uint16_t> halves;
    if (is_tf32) address = machine.upload(seen);
    for (float& value : seen) {
      const auto bits = std::bit_cast<uint32_t>(value);
      halves.push_back(bits >> 16);
      // CUTLASS rounds to tf32 by adding half a unit, and leaves it to mma to ignore the low bits.
      value = std::bit_cast<float>(is_tf32 ? (bits + 0x1000) >> 13 << 13 : bits >> 16 << 16);
    }
    if (!is_tf32) address = machine.upload(halves);
  }

  std::vector<float> seen;
  uint64_t address = 0;
};

/// Whether `actual` is further from the sum than f32 additions in any order can be.
bool is_wrong(float actual, int count, const std::function<double(int)>& term) {
  double sum = 0;
  double magnitude = 0;
  for (int i = 0; i < count; ++i) {
    sum += term(i);
    magnitude += std::abs(term(i));
  }
  return !(std::abs(actual - sum) <= count * 0x1p-24 * magnitude);
}

int wrong_outputs(const std::string& kernel, const std::string& text, int rows = kM) {
  Machine machine;
  const Operand a(machine, rows * kK, 1, kernel == kTf32);
  const Operand b(machine, kK * kN, 2, kernel == kTf32);
  const uint64_t d = machine.memory.allocate(sizeof(float) * rows * kN);
  machine.run(text, kernel, shape(2, 128, kSharedBytes),
              {a.address, b.address, d, machine.upload<int>({rows, kN, kK})});
  const std::vector<float> product = machine.download<float>(d);
  const bool k_is_last = kernel != kTransposed;
  int wrong = 0;
  for (int i = 0; i < rows * kN; ++i) {
    const int m = i / kN;
    const int n = i % kN;
    wrong += is_wrong(product[i], kK, [&](int k) {
      return double{a.seen[k_is_last ? m * kK + k : k * rows + m]} *
             b.seen[k_is_last ? n * kK + k : k * kN + n];
    });
  }
  return wrong;
}

std::string fault_of(const std::string& kernel, const std::string& text) {
  try {
    wrong_outputs(kernel, text);
  } catch (const Fault& fault) {
    return fault.what();
  }
  return "";
}

/// Where `what` occurs in the kernel's text.
std::vector<size_t> find_all(const std::string& text, const std::string& kernel, const std::string& what) {
  const size_t start = text.find(".entry " + kernel);
  const size_t end = text.find(".entry", start + 1);
  std::vector<size_t> places;
  for (size_t at = text.find(what, start); at < end; at = text.find(what, at + 1)) places.push_back(at);
  EXPECT_FALSE(places.empty()) << what;
  return places;
}

/// Swaps the first two registers in each mma's D (0), A (1) or B (2).
std::string swap_registers(const std::string& kernel, int operand) {
  std::string text = cutlass_ptx();
  for (size_t at : find_all(text, kernel, "mma.sync")) {
    for (int i = 0; i <= operand; ++i) at = text.find('{', at) + 1;
    const size_t comma = text.find(',', at);
    const size_t end = text.find_first_of(",}", comma + 1);
    text.replace(at, end - at, text.substr(comma + 1, end - comma - 1) + "," + text.substr(at, comma - at));
  }
  return text;
}

TEST(Cutlass, ProductsAgreeWithPlainLoops) {
  for (const std::string& kernel : {kPlain, kTransposed, kTf32})
    EXPECT_EQ(wrong_outputs(kernel, cutlass_ptx()), 0) << kernel;
}

TEST(Cutlass, ConvolutionAgreesWithPlainLoops) {
  constexpr int kSide = 7;
  constexpr int kFilters = 24;
  constexpr int kChannels = 40;
  Machine machine;
  const Operand image(machine, kSide * kSide * kChannels, 1, false);
  const Operand filters(machine, kFilters * 9 * kChannels, 2, false);
  const uint64_t out = machine.memory.allocate(sizeof(float) * kSide * kSide * kFilters);
  machine.run(cutlass_ptx(), "bf16_convolution", shape(1, 128, kSharedBytes),
              {image.address, filters.address, out, machine.upload<int>({kSide, kFilters, kChannels})});
  const std::vector<float> actual = machine.download<float>(out);
  for (int i = 0; i < std::ssize(actual); ++i) {
    ASSERT_FALSE(is_wrong(actual[i], 9 * kChannels, [&](int k) {
      const int y = i / kFilters / kSide + k / kChannels / 3 - 1;
      const int x = i / kFilters % kSide + k / kChannels % 3 - 1;
      if (std::min(x, y) < 0 || std::max(x, y) >= kSide) return 0.0;
      return double{image.seen[(y * kSide + x) * kChannels + k % kChannels]} *
             filters.seen[i % kFilters * 9 * kChannels + k];
    })) << i;
  }
}

// With whole tiles of rows, so that the swaps cannot be caught for moving undefined padding.
TEST(Cutlass, SwappedRegistersSpoilTheProduct) {
  constexpr int kRows = 128;
  for (const std::string& kernel : {kPlain, kTf32}) {
    EXPECT_EQ(wrong_outputs(kernel, cutlass_ptx(), kRows), 0) << kernel;
    EXPECT_GT(wrong_outputs(kernel, swap_registers(kernel, 0), kRows), kRows * kN / 3) << kernel;
    EXPECT_GT(wrong_outputs(kernel, swap_registers(kernel, 1), kRows), kRows * kN * 9 / 10) << kernel;
    EXPECT_GT(wrong_outputs(kernel, swap_registers(kernel, 2), kRows), kRows * kN * 9 / 10) << kernel;
  }
}

TEST(Cutlass, IgnoredTranspositionSpoilsTheProduct) {
  constexpr int kRows = 128;
  std::string text = cutlass_ptx();
  const std::vector<size_t> places = find_all(text, kTransposed, ".trans");
  for (const size_t at : std::views::reverse(places)) text.erase(at, 6);
  EXPECT_GT(wrong_outputs(kTransposed, text, kRows), kRows * kN * 9 / 10);
}

// The first of each ends the prologue, and the second is in the main loop.
TEST(Cutlass, RemovedBarriersAndWaitsAreCaught) {
  const std::string text = cutlass_ptx();
  const auto without = [&](const std::string& what, int index) {
    return fault_of(kPlain, std::string(text).insert(find_all(text, kPlain, what).at(index), "//"));
  };
  for (const int index : {0, 1}) {
    EXPECT_TRUE(mentions(without("bar.sync", index), {"race", "shared address"}));
    EXPECT_TRUE(mentions(without("cp.async.wait_group", index),
                         {"race", "cp.async fills that nothing has waited for"}));
  }
}

TEST(Cutlass, AccessOneElementTooFarIsCaught) {
  const auto with_bytes = [](int a, int d) {
    return cutlass_ptx() +
           fmt::format("// gradplan.arguments {} r:{} r:{} w:{} r:12\n", kPlain, a, 2 * kK * kN, d);
  };
  EXPECT_EQ(fault_of(kPlain, with_bytes(2 * kM * kK, 4 * kM * kN)), "");
  EXPECT_TRUE(mentions(fault_of(kPlain, with_bytes(2 * (kM * kK - 1), 4 * kM * kN)),
                       {"out of bounds", "reads 16 bytes", "argument 0"}));
  EXPECT_TRUE(mentions(fault_of(kPlain, with_bytes(2 * kM * kK, 4 * (kM * kN - 1))),
                       {"out of bounds", "writes 16 bytes", "argument 2"}));
}

}  // namespace
}  // namespace gradplan::simulator

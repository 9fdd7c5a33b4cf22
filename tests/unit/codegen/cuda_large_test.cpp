// Tensors past 2^31 and 2^32 elements, by running only the first and last block on sparse memory.

#include <gtest/gtest.h>

#include "ir/indexing.h"
#include "simulator/sample/sparse_launch.h"
#include "tests/unit/codegen/cases.h"

namespace gradplan::test {
namespace {

using namespace ir;

// Their product is past 2^32.
constexpr int64_t kRows = 70'001;
constexpr int64_t kColumns = 65'540;
constexpr int64_t kLast = kRows * kColumns - 1;

/// A program of one launch. Its inputs are zero but where they are set.
class LargeLaunch {
 public:
  explicit LargeLaunch(void (*build)(Program&), Precision precision = Precision::f32)
      : plan_(compile(build, precision)), device_(plan_), launch_(device_, plan_, variant().launches.back()) {
    EXPECT_EQ(variant().launches.size(), 1);
  }

  template <class T>
  void set(const std::string& input, int64_t element, T value) {
    launch_.set(argument(input), element, value);
  }

  /// The last element of the output, after the first and last block have run.
  float last_result() {
    launch_.run({0, launch_.blocks() - 1});
    const plan::Slot& output = variant().outputs[0];
    return launch_.get<float>(argument(output.name), output.type.elements() - 1);
  }

 private:
  static plan::Plan compile(void (*build)(Program&), Precision precision) {
    const CompileOptions options{.target = "cuda", .precision = precision};
    return driver::Compiler(options).generate(fused_module(Case{"", build}.text(), options));
  }

  const plan::Variant& variant() const { return plan_.entries[0].variants[0]; }

  size_t argument(const std::string& name) const {
    const std::vector<plan::Argument>& arguments = variant().launches.back().arguments;
    return std::ranges::find(
               arguments, name,
               [&](const plan::Argument& each) { return variant().buffers[each.buffer].name; }) -
           arguments.begin();
  }

  plan::Plan plan_;
  simulator::SparseDevice device_;
  simulator::SparseLaunch launch_;
};

TEST(LargeTensors, Map) {
  LargeLaunch launch([](Program& p) { p.out({p.in({kRows, kColumns}) * 2.0}); });
  launch.set("x0", kLast, 1.5F);
  EXPECT_EQ(launch.last_result(), 3);
}

TEST(LargeTensors, Transpose) {
  LargeLaunch launch([](Program& p) { p.out({transpose(p.in({kRows, kColumns}), {1, 0})}); });
  launch.set("x0", kLast, 1.5F);
  EXPECT_EQ(launch.last_result(), 1.5);
}

TEST(LargeTensors, RowSums) {
  LargeLaunch launch([](Program& p) { p.out({reduce_sum(p.in({kRows * 16, kColumns / 16}), {1})}); });
  launch.set("x0", kRows * 16 * (kColumns / 16) - 1, 1.5F);
  launch.set("x0", (kRows * 16 - 1) * (kColumns / 16), 2.0F);
  EXPECT_EQ(launch.last_result(), 3.5);
}

TEST(LargeTensors, Gather) {
  LargeLaunch launch([](Program& p) {
    const Value table = p.in({kRows, kColumns});
    p.out({gather(table, broadcast(p.in({3}, DType::i64), {3, kColumns}, {0}), 0)});
  });
  launch.set("x0", kLast, 1.5F);
  launch.set("x1", 2, kRows - 1);
  EXPECT_EQ(launch.last_result(), 1.5);
}

TEST(LargeTensors, Convolution) {
  for (const Precision precision : {Precision::f32, Precision::tf32}) {
    LargeLaunch launch(
        [](Program& p) {
          const Value x = p.in({1100, 4, 1024, 1024});
          p.out({conv(x, p.in({16, 4, 3, 3}), {{1, 1}, {1, 1}, {1, 1}}, {1100, 16, 1024, 1024})});
        },
        precision);
    launch.set("x0", (int64_t{1100} << 22) - 1, 1.5F);
    launch.set("x1", 16 * 4 * 9 - 5, 2.0F);
    EXPECT_EQ(launch.last_result(), 3);
  }
}

TEST(LargeTensors, Attention) {
  LargeLaunch launch([](Program& p) {
    const Value x = p.in({540'000, 128, 64});
    p.out({attention(x, x, p.in(x.shape()), {})});
  });
  launch.set("x1", int64_t{540'000} * 128 * 64 - 1, 256.0F);
  EXPECT_EQ(launch.last_result(), 2);
}

}  // namespace
}  // namespace gradplan::test

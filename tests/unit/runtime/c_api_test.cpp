#include <gmock/gmock.h>

#include <array>
#include <thread>

#include "codegen/budget.h"
#include "ir/text/text.h"
#include "runtime/c/gradplan.h"
#include "runtime/plan/plan_file.h"

namespace gradplan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kModel = R"(gpir 1
state parameter @total: f32[2] = constant(1.0)
state hyperparameter @rate: f64[] = constant(2.0)
func @add(%x: i32[2]) {
  check %x {limit = 10, ignored = [], subject = "digit"}
  %total = read {state = "total"} : f32[2]
  %rate = read {state = "rate"} : f64[]
  %narrow = convert %rate : f32[]
  %rates = broadcast %narrow {axes = []} : f32[2]
  %real = convert %x : f32[2]
  %step = mul %real, %rates
  %next = add %total, %step
  write %next {state = "total"}
  return %next
})";

using Pair = std::array<float, 2>;

class CApi : public testing::Test {
 protected:
  CApi()
      : bytes_(
            plan::serialize(codegen::compile(codegen::optimize(ir::parse(kModel, "model.gpir"), {}), {}))) {
    EXPECT_EQ(gp_plan_from_memory(bytes_.data(), bytes_.size(), &plan_), GP_OK);
    EXPECT_EQ(gp_instance_create(plan_, nullptr, &instance_), GP_OK);
  }
  ~CApi() override {
    gp_plan_destroy(plan_);
    gp_instance_destroy(instance_);
  }

  static gp_status add(gp_instance* instance, std::array<int32_t, 2> digits) {
    Pair next{};
    const void* input = digits.data();
    void* output = next.data();
    return gp_instance_run(instance, 0, 0, &input, 1, &output, 1);
  }

  static Pair total(gp_instance* instance) {
    Pair values{};
    EXPECT_EQ(gp_instance_read_state(instance, "total", values.data(), sizeof values), GP_OK);
    return values;
  }

  static void expect_refusal(gp_status status, const std::string& cause) {
    EXPECT_EQ(status, GP_REFUSED) << cause;
    EXPECT_THAT(gp_last_error(), HasSubstr(cause));
  }

  std::vector<std::byte> bytes_;
  gp_plan* plan_ = nullptr;
  gp_instance* instance_ = nullptr;
};

TEST_F(CApi, DescribesAPlan) {
  EXPECT_STREQ(gp_plan_entry_name(plan_, 0), "add");
  EXPECT_EQ(gp_plan_variant_count(plan_, 0), 1U);
  const gp_tensor_info& x = *gp_plan_input(plan_, 0, 0, 0);
  EXPECT_STREQ(x.dtype, "i32");
  EXPECT_EQ(std::tuple(x.rank, x.shape[0], x.strides[0], x.bytes), std::tuple(1U, 2, 1, 8U));
  EXPECT_STREQ(gp_plan_output(plan_, 0, 0, 0)->name, "next");
  EXPECT_STREQ(gp_plan_state(plan_, 1)->name, "rate");
  EXPECT_EQ(gp_plan_entry_name(plan_, 1), nullptr);
  EXPECT_EQ(gp_plan_input(plan_, 0, 0, 1), nullptr);
  EXPECT_EQ(gp_plan_output(plan_, 0, 1, 0), nullptr);
  EXPECT_EQ(gp_plan_state(nullptr, 0), nullptr);
}

TEST_F(CApi, ReadsAndWritesStateBetweenSteps) {
  const Pair start{10, 20};
  ASSERT_EQ(gp_instance_write_state(instance_, "total", start.data(), sizeof start), GP_OK);
  ASSERT_EQ(gp_instance_set(instance_, "rate", 0.5), GP_OK);
  ASSERT_EQ(add(instance_, {2, 4}), GP_OK);
  EXPECT_THAT(total(instance_), ElementsAre(11, 22));
  double rate = 0;
  ASSERT_EQ(gp_instance_get(instance_, "rate", &rate), GP_OK);
  EXPECT_EQ(rate, 0.5);
}

TEST_F(CApi, BadDataChangesNothingAndTheNextStepWorks) {
  EXPECT_EQ(add(instance_, {3, 12}), GP_DATA_ERROR);
  EXPECT_THAT(gp_last_error(), HasSubstr("model.gpir:5: digit 12 at index [1]"));
  EXPECT_EQ(add(instance_, {3, 4}), GP_OK);
  EXPECT_THAT(total(instance_), ElementsAre(7, 9));
}

TEST_F(CApi, UsesTheCallersMemory) {
  Pair own{5, 6};
  const gp_binding binding{"total", own.data()};
  alignas(64) std::array<std::byte, 1024> arena{};
  ASSERT_LE(gp_plan_arena_bytes(plan_), arena.size());
  gp_options options{.size = sizeof options, .arena = arena.data(), .state = &binding, .state_count = 1};
  gp_instance* bound = nullptr;
  ASSERT_EQ(gp_instance_create(plan_, &options, &bound), GP_OK);
  EXPECT_EQ(add(bound, {1, 2}), GP_OK);
  gp_instance_destroy(bound);
  EXPECT_THAT(own, ElementsAre(7, 10));

  options.arena = &arena[4];
  expect_refusal(gp_instance_create(plan_, &options, &bound), "aligned");
  EXPECT_EQ(bound, nullptr);
}

TEST_F(CApi, ThreadsRunSeparateInstancesOfOnePlan) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int32_t digit = 0; digit < 4; ++digit) {
    threads.emplace_back([this, digit] {
      gp_instance* own = nullptr;
      ASSERT_EQ(gp_instance_create(plan_, nullptr, &own), GP_OK);
      for (int step = 0; step < 1000; ++step) ASSERT_EQ(add(own, {digit, 1}), GP_OK);
      EXPECT_THAT(total(own), ElementsAre(1 + 2000 * digit, 2001));
      gp_instance_destroy(own);
    });
  }
}

TEST_F(CApi, RefusesMistakesByName) {
  gp_plan* other = plan_;
  expect_refusal(gp_plan_from_memory(bytes_.data(), bytes_.size() - 1, &other), "truncated");
  EXPECT_EQ(other, nullptr);
  expect_refusal(gp_plan_load(nullptr, &other), "'path' is NULL");
  size_t entry = 0;
  expect_refusal(gp_plan_find_entry(plan_, "ad", &entry), "'add'");
  expect_refusal(gp_instance_run(instance_, 1, 0, nullptr, 0, nullptr, 0), "no entry 1");
  expect_refusal(gp_instance_run(instance_, 0, 0, nullptr, 0, nullptr, 0), "has 1 inputs, not 0");
  expect_refusal(gp_instance_run(instance_, 0, 0, nullptr, 1, nullptr, 1), "'inputs' is NULL");
  expect_refusal(gp_instance_write_state(instance_, "total", &entry, 4), "has 8 bytes, not 4");
  expect_refusal(gp_instance_set(instance_, "total", 1), "not one number");
  expect_refusal(gp_instance_set(nullptr, "rate", 1), "'instance' is NULL");
  const gp_options unsized{};
  gp_instance* instance = nullptr;
  expect_refusal(gp_instance_create(plan_, &unsized, &instance), "gp_options.size");
}

}  // namespace
}  // namespace gradplan

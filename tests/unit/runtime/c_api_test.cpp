#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "plan/plan_file.h"
#include "runtime/c/gradplan.h"
#include "tests/unit/runtime/hand_made.h"

namespace gradplan::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Counts = std::array<float, kCounts>;

constexpr Labels kLabels{0, 0, 0, 1, 1, 4};
constexpr gp_options kWithWorkers{.size = sizeof(gp_options), .threads = 3};

class CApi : public testing::Test {
 protected:
  CApi() : bytes_(plan::serialize(counting_plan())) {
    EXPECT_EQ(gp_plan_from_memory(bytes_.data(), bytes_.size(), &plan_), GP_OK);
    EXPECT_EQ(gp_instance_create(plan_, &kWithWorkers, &instance_), GP_OK);
  }
  ~CApi() override {
    gp_plan_destroy(plan_);
    gp_instance_destroy(instance_);
  }

  static gp_status step(gp_instance* instance, const Labels& labels) {
    float total = 0;
    const void* input = labels.data();
    void* output = &total;
    return gp_instance_run(instance, 0, 0, &input, 1, &output, 1);
  }

  static Counts counts(gp_instance* instance) {
    Counts values{};
    EXPECT_EQ(gp_instance_read_state(instance, "counts", values.data(), sizeof values), GP_OK);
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
  EXPECT_STREQ(gp_plan_entry_name(plan_, 0), "count");
  EXPECT_EQ(gp_plan_variant_count(plan_, 0), 1U);
  const gp_tensor_info& x = *gp_plan_input(plan_, 0, 0, 0);
  EXPECT_STREQ(x.dtype, "i32");
  EXPECT_EQ(std::tuple(x.rank, x.shape[0], x.strides[0], x.bytes), std::tuple(2U, 2, 3, 24U));
  EXPECT_STREQ(gp_plan_output(plan_, 0, 0, 0)->name, "total");
  EXPECT_STREQ(gp_plan_state(plan_, 1)->name, "lr");
  EXPECT_EQ(gp_plan_entry_name(plan_, 2), nullptr);
  EXPECT_EQ(gp_plan_input(plan_, 0, 0, 1), nullptr);
  EXPECT_EQ(gp_plan_output(plan_, 0, 1, 0), nullptr);
  EXPECT_EQ(gp_plan_state(nullptr, 0), nullptr);
}

TEST_F(CApi, ReadsAndWritesStateBetweenSteps) {
  const Counts start{10, 20, 30, 40, 50};
  ASSERT_EQ(gp_instance_write_state(instance_, "counts", start.data(), sizeof start), GP_OK);
  ASSERT_EQ(gp_instance_set(instance_, "lr", 4), GP_OK);
  ASSERT_EQ(step(instance_, kLabels), GP_OK);
  EXPECT_THAT(counts(instance_), ElementsAre(16, 24, 30, 40, 52));
  double rate = 0;
  ASSERT_EQ(gp_instance_get(instance_, "lr", &rate), GP_OK);
  EXPECT_EQ(rate, 4);
}

TEST_F(CApi, BadDataChangesNothingAndTheNextStepWorks) {
  EXPECT_EQ(step(instance_, {3, 12}), GP_DATA_ERROR);
  EXPECT_THAT(gp_last_error(), HasSubstr("model.json:7: node 'loss': label 12 at index [0,1]"));
  EXPECT_EQ(step(instance_, kLabels), GP_OK);
  EXPECT_THAT(counts(instance_), ElementsAre(3, 2, 0, 0, 1));
}

TEST_F(CApi, UsesTheCallersMemory) {
  Counts own{5, 6};
  const gp_binding binding{"counts", own.data()};
  alignas(64) std::array<std::byte, 1024> arena{};
  ASSERT_LE(gp_plan_arena_bytes(plan_), arena.size());
  gp_options options{.size = sizeof options, .arena = arena.data(), .state = &binding, .state_count = 1};
  gp_instance* bound = nullptr;
  ASSERT_EQ(gp_instance_create(plan_, &options, &bound), GP_OK);
  EXPECT_EQ(step(bound, kLabels), GP_OK);
  gp_instance_destroy(bound);
  EXPECT_THAT(own, ElementsAre(8, 8, 0, 0, 1));

  options.arena = &arena[4];
  expect_refusal(gp_instance_create(plan_, &options, &bound), "aligned");
  EXPECT_EQ(bound, nullptr);
}

TEST_F(CApi, ThreadsRunSeparateInstancesOfOnePlan) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int32_t label = 0; label < 4; ++label) {
    threads.emplace_back([this, label] {
      gp_instance* own = nullptr;
      ASSERT_EQ(gp_instance_create(plan_, &kWithWorkers, &own), GP_OK);
      for (int i = 0; i < 1000; ++i) ASSERT_EQ(step(own, {label, 4, 4, 4, 4, 4}), GP_OK);
      EXPECT_EQ(step(own, {10 + label}), GP_DATA_ERROR);
      EXPECT_THAT(gp_last_error(), HasSubstr(fmt::format("label {} ", 10 + label)));
      Counts expected{0, 0, 0, 0, 5000};
      expected.at(label) = 1000;
      EXPECT_EQ(counts(own), expected);
      gp_instance_destroy(own);
    });
  }
}

TEST_F(CApi, AForkedChildCanUseAndDestroyAnInstance) {
  ASSERT_EQ(step(instance_, kLabels), GP_OK);
  const pid_t child = fork();
  if (child == 0) {
    const bool works = step(instance_, kLabels) == GP_OK && counts(instance_)[0] == 6;
    gp_instance_destroy(instance_);
    _exit(works ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(counts(instance_)[0], 3);
}

TEST_F(CApi, NeedsATransportForAsManyReplicasAsThePlanHas) {
  EXPECT_EQ(gp_plan_replicas(plan_), 1U);
  gp_replicas transport{.count = 2};
  const gp_options options{.size = sizeof(gp_options), .replicas = &transport};
  gp_instance* instance = nullptr;
  expect_refusal(gp_instance_create(plan_, &options, &instance), "needs both of its callbacks");
  transport.start = [](void*, const gp_exchange*) { return 1; };
  transport.finish = [](void*, int, int*) { return 1; };
  expect_refusal(gp_instance_create(plan_, &options, &instance),
                 "for 1 replica, but it was started on 2 ranks");
}

TEST_F(CApi, RefusesMistakesByName) {
  gp_plan* other = plan_;
  expect_refusal(gp_plan_from_memory(bytes_.data(), bytes_.size() - 1, &other), "truncated");
  EXPECT_EQ(other, nullptr);
  expect_refusal(gp_plan_load(nullptr, &other), "'path' is NULL");
  size_t entry = 0;
  expect_refusal(gp_plan_find_entry(plan_, "cont", &entry), "'count'");
  expect_refusal(gp_instance_run(instance_, 2, 0, nullptr, 0, nullptr, 0), "no entry 2");
  expect_refusal(gp_instance_run(instance_, 0, 0, nullptr, 0, nullptr, 0), "has 1 inputs, not 0");
  expect_refusal(gp_instance_run(instance_, 0, 0, nullptr, 1, nullptr, 1), "'inputs' is NULL");
  expect_refusal(gp_instance_write_state(instance_, "counts", &entry, 4), "has 20 bytes, not 4");
  expect_refusal(gp_instance_set(instance_, "counts", 1), "not one number");
  expect_refusal(gp_instance_set(nullptr, "lr", 1), "'instance' is NULL");
  const gp_options unsized{};
  gp_instance* instance = nullptr;
  expect_refusal(gp_instance_create(plan_, &unsized, &instance), "gp_options.size");
}

}  // namespace
}  // namespace gradplan::test

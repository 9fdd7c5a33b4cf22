#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "codegen/cuda/streams/assign.h"
#include "codegen/cuda/streams/lifetime_slack.h"
#include "plan/memory_use.h"
#include "plan/validate.h"
#include "runtime/instance.h"
#include "tests/unit/codegen/differential.h"

namespace gradplan::codegen {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<int64_t> streams_of(const std::vector<Assignment>& assignments) {
  std::vector<int64_t> streams;
  streams.reserve(assignments.size());
  for (const Assignment& assignment : assignments) streams.push_back(assignment.stream);
  return streams;
}

std::vector<Task> random_tasks(std::mt19937& random) {
  std::vector<Task> tasks(1 + random() % 30);
  for (int64_t task = 0; task < std::ssize(tasks); ++task) {
    tasks[task] = {.time = 1.0 + random() % 20, .is_collective = random() % 16 == 0};
    for (int64_t before = 0; before < task; ++before) {
      if (random() % (2 + task - before) == 0) tasks[task].after.push_back(before);
    }
  }
  return tasks;
}

bool keeps_the_order(const std::vector<Task>& tasks, const std::vector<Assignment>& assignments) {
  std::vector<std::set<int64_t>> follows(tasks.size());
  for (int64_t task = 0; task < std::ssize(tasks); ++task) {
    for (int64_t before = 0; before < task; ++before) {
      if (assignments[before].stream != assignments[task].stream &&
          std::ranges::count(assignments[task].waits, before) == 0)
        continue;
      follows[task].insert(before);
      follows[task].insert(follows[before].begin(), follows[before].end());
    }
    if (!std::ranges::includes(follows[task], tasks[task].after)) return false;
  }
  return true;
}

TEST(AssignStreams, KeepsTheOrderWithNoWaitToSpare) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const std::vector<Task> tasks = random_tasks(random);
    const int64_t streams = 1 + trial % 5;
    std::vector<Assignment> assignments = assign_streams(tasks, streams, 0.5);
    ASSERT_TRUE(keeps_the_order(tasks, assignments));
    ASSERT_LT(std::ranges::max(streams_of(assignments)), streams);
    for (Assignment& assignment : assignments) {
      for (int64_t& wait : assignment.waits) {
        const int64_t awaited = std::exchange(wait, -1);
        ASSERT_FALSE(keeps_the_order(tasks, assignments));
        wait = awaited;
      }
    }
  }
}

TEST(AssignStreams, GivesTheCriticalPathAndTheCollectivesAStreamEach) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 100; ++trial) {
    const std::vector<Task> tasks = random_tasks(random);
    const std::vector<int64_t> streams = streams_of(assign_streams(tasks, 3, 0.5));
    for (const int64_t task : Timing(tasks).critical_path)
      ASSERT_EQ(streams[task], tasks[task].is_collective ? 2 : 0);
    if (std::ranges::none_of(tasks, &Task::is_collective)) continue;
    for (size_t task = 0; task < tasks.size(); ++task)
      ASSERT_EQ(streams[task] == 2, tasks[task].is_collective);
  }
}

// Each layer has an input gradient, and beside it a weight gradient with its update.
const std::vector<Task> kBackward{{10}, {10, {0}}, {6, {0}}, {1, {2}}, {10, {1}}, {6, {1}}, {1, {5}}};

TEST(AssignStreams, RunsWeightGradientsBesideInputGradients) {
  const std::vector<Assignment> assignments = assign_streams(kBackward, 4, 0.5);
  EXPECT_THAT(streams_of(assignments), ElementsAre(0, 0, 1, 1, 0, 1, 1));
  EXPECT_THAT(assignments[5].waits, ElementsAre(1));
}

TEST(AssignStreams, SharesOutMoreWorkThanTheSideStreamsCanHide) {
  const std::vector<int64_t> streams = streams_of(assign_streams(std::vector<Task>(12, {1}), 3, 0.5));
  for (const int64_t stream : {0, 1, 2}) EXPECT_EQ(std::ranges::count(streams, stream), 4);
}

TEST(LifetimeSlack, ASideTaskSpansTheCriticalOnesThatItRunsBeside) {
  const std::vector<Span> spans = overlap_spans(kBackward);
  EXPECT_EQ(std::pair(spans[1].begin, spans[1].end), std::pair(1L, 2L));
  EXPECT_EQ(std::pair(spans[5].begin, spans[5].end), std::pair(4L, 6L));
  EXPECT_EQ(spans[2].end, 5);
}

TEST(LifetimeSlack, StretchesSmallBuffersFirstAndStaysWithinTheLimit) {
  const std::vector<passes::Lifetime> lives =
      stretch({{0, 1, 5}, {0, 1, 2}, {2, 3, 6}}, std::vector<Span>{{0, 4}, {0, 4}, {2, 3}}, 10);
  EXPECT_EQ(lives[0].end, 2);
  EXPECT_EQ(lives[1].end, 4);
}

#ifdef SIMULATED_DRIVER

/// Weight gradients can run beside input gradients, in a loop too. Much smaller, and the loop would be a
/// kernel.
constexpr const char* kModel = R"(gpir 1
state parameter @v: f32[16,16,3] = uniform(-0.2, 0.2)
state parameter @w: f32[16,16,3] = uniform(-0.2, 0.2)
func @step(%x: f32[4,16,96]) {
  %v = read {state = "v"} : f32[16,16,3]
  %w = read {state = "w"} : f32[16,16,3]
  %a = conv %x, %v {stride = [1], dilation = [1], padding = [1], groups = 1} : f32[4,16,96]
  %b = scan %a {trips = 2, carried = 1, reverse = 0} {
    %p = argument : f32[4,16,96]
    %q = conv %p, %w {stride = [1], dilation = [1], padding = [1], groups = 1} : f32[4,16,96]
    %next = tanh %q
    yield %next
  }
  %y = conv %b, %v {stride = [1], dilation = [1], padding = [1], groups = 1} : f32[4,16,96]
  %dv, %dw = grad %y, %x, %v, %w {outputs = 1}
  %next_v = sub %v, %dv
  %next_w = sub %w, %dw
  write %next_v {state = "v"}
  write %next_w {state = "w"}
  return %y
}
)";

class CompiledStreams : public testing::Test {
 protected:
  /// With no copies, which would take the kernels' streams, and whose waits a loop's end may make needless.
  /// copies_test.cpp has those.
  static CompileOptions on_the_device() {
    CompileOptions options = test::runnable_targets().back();
    options.host_budget = 0;
    return options;
  }

  static plan::Plan plan_for(int64_t streams, std::optional<int64_t> budget = {}) {
    CompileOptions options = on_the_device();
    options.streams = streams;
    options.memory_budget = budget;
    plan::Plan plan = driver::Compiler(options).generate(test::fused_module(kModel, options));
    EXPECT_EQ(plan::find_fault(plan), std::nullopt);
    return plan;
  }

  static int64_t smallest_budget() { return test::budget_range(kModel, on_the_device()).smallest; }

  static std::vector<plan::Launch>& launches_of(plan::Plan& plan) {
    return plan.entries[0].variants[0].launches;
  }

  /// The outputs of two steps, of which the second replays a graph, and then the state.
  static std::vector<std::vector<double>> train(const plan::Plan& plan, int seed) {
    setenv("GRADPLAN_SIMULATOR_SEED", std::to_string(seed).c_str(), 1);
    runtime::Instance instance(std::make_shared<plan::Plan>(plan));
    unsetenv("GRADPLAN_SIMULATOR_SEED");
    std::vector<float> data(4 * 16 * 96);
    for (size_t i = 0; i < data.size(); ++i) data[i] = std::sin(static_cast<float>(i * i)) / 16;
    std::vector<std::vector<double>> results;
    std::vector<float> y(data.size());
    for (int step = 0; step < 2; ++step) {
      instance.run(0, 0, std::array<const void*, 1>{data.data()}, std::array<void*, 1>{y.data()});
      results.emplace_back(y.begin(), y.end());
    }
    for (const char* name : {"v", "w"}) results.push_back(instance.read_state(name).values());
    return results;
  }
};

TEST_F(CompiledStreams, TakeNoMoreMemoryThanTheyMay) {
  const int64_t tight = plan_for(1).arena_bytes;
  EXPECT_LE(plan_for(4).arena_bytes, tight + tight / 16);
  EXPECT_GT(plan_for(4, int64_t{1} << 30).arena_bytes, tight);
  EXPECT_EQ(plan::peak_bytes(plan_for(4, smallest_budget())), smallest_budget());
}

TEST_F(CompiledStreams, GiveTheBitsOfOneStreamInEveryInterleaving) {
  for (const std::optional<int64_t> budget :
       {std::optional(int64_t{1} << 30), std::optional(smallest_budget())}) {
    const auto expected = train(plan_for(1, budget), 0);
    plan::Plan plan = plan_for(4, budget);
    const plan::Loop& loop = plan.entries[0].variants[0].loops.at(1);
    const auto body = std::span(launches_of(plan)).subspan(loop.first, loop.end - loop.first);
    ASSERT_TRUE(
        std::ranges::any_of(body, [&](const plan::Launch& each) { return each.stream != body[0].stream; }));
    for (int seed = 1; seed <= 20; ++seed) ASSERT_EQ(train(plan, seed), expected) << "seed " << seed;
  }
}

// An instance trusts that its plan has been verified, so the fault reaches the GPU.
TEST_F(CompiledStreams, TheVerifierAndTheSimulatorBothMissNoRemovedWait) {
  plan::Plan plan = plan_for(4, smallest_budget());
  int removed = 0;
  for (plan::Launch& launch : launches_of(plan)) {
    const std::vector<int64_t> waits = launch.waits;
    for (const int64_t awaited : waits) {
      std::erase(launch.waits, awaited);
      EXPECT_THAT(plan::find_fault(plan).value_or(""), HasSubstr("without waiting for"));
      testing::internal::CaptureStderr();
      EXPECT_THROW(train(plan, 0), InternalError);
      EXPECT_THAT(testing::internal::GetCapturedStderr(),
                  HasSubstr("on another stream, with no wait between"));
      launch.waits = waits;
      ++removed;
    }
  }
  EXPECT_GT(removed, 1);
}

#endif

}  // namespace
}  // namespace gradplan::codegen

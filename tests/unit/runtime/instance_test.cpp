#include "runtime/instance.h"

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "plan/plan_file.h"
#include "runtime/embedded_runner.h"
#include "runtime/initializer.h"
#include "tests/unit/runtime/hand_made.h"

namespace gradplan::test {
namespace {

using runtime::Instance;

TEST(Instance, RunsStepsOnAnyNumberOfThreads) {
  for (const int threads : {1, 2, 100}) {
    Instance instance(share(counting_plan()), {.threads = threads});
    EXPECT_EQ(count(instance, {0, 0, 0, 1, 4, 4}), 0);
    instance.write_state("lr", io::HostTensor::from_values({DType::f32, {}}, {{20}}));
    EXPECT_EQ(count(instance, {2, 2, 2, 2, 2, 0}), 6);
    EXPECT_EQ(instance.read_state("counts").values(), (Values{13, 1, 50, 0, 2}));
  }
}

TEST(Instance, AFailedCheckNamesTheValueAndTheNextCallWorks) {
  Instance instance(share(counting_plan()));
  EXPECT_EQ(error_of<runtime::DataError>([&] { count(instance, {0, 1, 2, 3, -7, 5}); }),
            "model.json:7: node 'loss': label -7 at index [1,1] is outside the valid range 0 to 4");
  count(instance, {3, 3, 3, 3, 3, 3});
  EXPECT_EQ(instance.read_state("counts").values(), (Values{0, 0, 0, 6, 0}));
}

TEST(Instance, UsesBoundMemoryInPlace) {
  std::array<float, kCounts> counts{1, 2, 3, 4, 5};
  alignas(64) std::array<float, 128> arena{};
  Instance instance(share(counting_plan()),
                    {.bound_state = {{"counts", counts.data()}}, .bound_arena = arena.data()});
  EXPECT_EQ(count(instance, {0, 0, 0, 0, 0, 0}), 15);
  EXPECT_EQ(counts[0], 7);
  EXPECT_EQ(arena[64], 1);
  EXPECT_TRUE(
      mentions(error_of([&] { Instance(share(counting_plan()), {.bound_arena = &arena[1]}); }), "aligned"));
}

TEST(EmbeddedRunner, UsesTheMemoryAndThreadsOfEachCall) {
  const plan::Plan plan = counting_plan();
  const auto runner = runtime::make_cpu_runner(plan, {});
  alignas(64) std::array<std::array<float, 128>, 2> arenas{};
  ASSERT_EQ(runner->block_bytes(), sizeof arenas[0]);
  std::array<std::array<float, kCounts>, 2> counts{};
  Labels labels{};
  float lr = 0;
  float total = 0;
  const auto call = [&](size_t arena, size_t state, int threads) {
    lr += 2;
    runner->run({.block = reinterpret_cast<std::byte*>(arenas.at(arena).data()),
                 .tensors = std::array<void*, 4>{&counts.at(state), &lr, &labels, &total},
                 .threads = threads});
  };
  call(0, 0, 1);
  call(0, 1, 1);
  call(1, 1, 3);
  call(1, 0, 2);
  EXPECT_EQ(std::pair(counts[0][0], counts[1][0]), std::pair(6.0F + 24, 12.0F + 18));
  EXPECT_EQ(std::pair(arenas[0][64], arenas[1][64]), std::pair(2.0F, 4.0F));
  labels[3] = kCounts;
  EXPECT_THROW(call(0, 0, 2), runtime::DataError);
  EXPECT_EQ(counts[0][0], 30);
}

TEST(Instance, StateIsRowMajorWhateverItsStrides) {
  plan::Plan plan = counting_plan();
  const TensorType type{DType::i32, {2, 2}};
  plan.state.push_back({{"w", type}, {1, 3}});
  std::array<int32_t, 5> memory{0, 0, 99, 0, 0};
  Instance instance(share(plan), {.bound_state = {{"w", memory.data()}}});
  instance.write_state("w", io::HostTensor::from_values(type, {{1, 2, 3, 4}}));
  EXPECT_EQ(memory, (std::array{1, 3, 99, 2, 4}));
  EXPECT_EQ(instance.read_state("w").values(), (Values{1, 2, 3, 4}));
}

TEST(Instance, StartsFromTheValuesInItsFile) {
  // The second is streamed in several chunks, which begin within pages.
  const io::HostTensor small = io::HostTensor::from_values({DType::i32, {2, 2}}, {{1, 2, 3, 4}});
  const io::HostTensor large = runtime::initial_value(
      {"large", {DType::f32, {2'500'001}}, StateRole::parameter, {Initializer::Kind::uniform, 0, 1}}, 0);
  plan::Plan plan = counting_plan();
  plan.state.push_back({{"small", small.type}, {1, 2}, {small.data}});
  plan.state.push_back({{"large", large.type}, {1}, {large.data}});
  const TemporaryFolder folder;
  plan::save(plan, folder.path() + "/a.gplan");
  const auto loaded = share(plan::load(folder.path() + "/a.gplan"));
  for (int start = 0; start < 2; ++start) {
    Instance instance(loaded);
    EXPECT_TRUE(instance.read_state("small") == small);
    EXPECT_TRUE(instance.read_state("large") == large);
  }
}

TEST(Instance, RefusesWrongNamesAndTypes) {
  Instance instance(share(counting_plan()));
  EXPECT_TRUE(mentions(error_of([&] { instance.read_state("conts"); }), "did you mean 'counts'"));
  EXPECT_TRUE(
      mentions(error_of([&] { runtime::find_entry(instance.plan(), "idel"); }), "did you mean 'idle'"));
  EXPECT_TRUE(mentions(error_of([&] { instance.write_state("lr", io::HostTensor::zeros({DType::f64, {}})); }),
                       "is f32[], not f64[]"));
}

TEST(Instance, RefusesWhatThisMachineLacks) {
  plan::Plan plan = counting_plan();
  plan.arena_bytes = int64_t{1} << 50;
  EXPECT_TRUE(mentions(error_of([&] { Instance{share(plan)}; }), "cannot allocate 1.00 PiB"));
  plan.cpu_features = {"sse2", "avx1024"};
  EXPECT_TRUE(mentions(error_of([&] { Instance{share(plan)}; }), "this CPU lacks avx1024;"));
}

TEST(Trace, KeepsTheLatestLaunches) {
  Instance instance(share(counting_plan()), {.traced_launches = 3});
  count(instance, {});
  count(instance, {});
  const auto json = nlohmann::json::parse(instance.trace_json());
  EXPECT_EQ(json["otherData"]["dropped_launches"], 5);
  ASSERT_EQ(json["traceEvents"].size(), 3);
  EXPECT_EQ(json["traceEvents"][0]["name"], "total");
  EXPECT_EQ(json["traceEvents"][2]["args"]["flops"], 10);
  EXPECT_EQ(json["traceEvents"][2]["args"]["source"], "model.json:7: node 'loss'");
}

StateVariable random_variable(Initializer::Kind kind, double a, double b) {
  return {"w", {DType::f32, {100, 200}}, StateRole::parameter, {kind, a, b}};
}

void expect_moments(const Values& values, double mean, double deviation) {
  double sum = 0;
  double squares = 0;
  for (const double value : values) {
    sum += value;
    squares += (value - mean) * (value - mean);
  }
  const auto count = static_cast<double>(values.size());
  const double tolerance = 4 * deviation / std::sqrt(count);
  EXPECT_NEAR(sum / count, mean, tolerance);
  EXPECT_NEAR(std::sqrt(squares / count), deviation, tolerance);
}

TEST(Initializer, DrawsFromTheDistribution) {
  const Values uniform =
      runtime::initial_value(random_variable(Initializer::Kind::uniform, -1, 3), 0).values();
  expect_moments(uniform, 1, 4 / std::sqrt(12));
  EXPECT_GE(std::ranges::min(uniform), -1);
  EXPECT_LE(std::ranges::max(uniform), 3);
  expect_moments(runtime::initial_value(random_variable(Initializer::Kind::normal, 5, 2), 0).values(), 5, 2);
}

TEST(Initializer, DependsOnTheNameAndTheSeedAlone) {
  StateVariable variable = random_variable(Initializer::Kind::uniform, 0, 1);
  const io::HostTensor value = runtime::initial_value(variable, 7);
  plan::Plan plan = counting_plan();
  plan.state.push_back({variable, {1, 100}});
  plan.state.push_back({{"seed", {DType::i64, {}}, StateRole::seed}, {}});
  Instance instance(share(plan), {.seed = 7});
  EXPECT_TRUE(instance.read_state("w") == value);
  EXPECT_EQ(instance.read_state("seed").value(0), 7);
  EXPECT_FALSE(runtime::initial_value(variable, 8) == value);
  variable.name = "v";
  EXPECT_FALSE(runtime::initial_value(variable, 7) == value);
}

}  // namespace
}  // namespace gradplan::test

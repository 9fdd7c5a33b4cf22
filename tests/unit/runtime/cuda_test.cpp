// The CUDA executor, on the simulated GPU.

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <numeric>
#include <thread>

#include "plan/validate.h"
#include "runtime/cuda/shared_library.h"
#include "runtime/embedded_runner.h"
#include "runtime/initializer.h"
#include "simulator/driver/driver.h"
#include "support/file.h"
#include "tests/unit/runtime/hand_made.h"

namespace gradplan::test {
namespace {

using runtime::Instance;

constexpr int64_t kProductElements = 64;
constexpr double kFallbackMark = 42;

plan::Plan cuda_plan() {
  plan::Plan plan = counting_plan_without_code(plan::Target::cuda);
  const SharedBytes ptx = map_file(COUNTING_PTX);
  plan.code.assign(ptx.view.begin(), ptx.view.end());
  return plan;
}

/// `scale` runs beside the rest, on stream 1.
plan::Plan two_stream_plan(std::vector<plan::Loop> loops = {}) {
  plan::Plan plan = cuda_plan();
  plan::Variant& variant = plan.entries[0].variants[0];
  variant.launches[2].stream = 1;
  variant.launches[3].waits = {2};
  variant.loops = std::move(loops);
  variant.buffers[2].is_carried = true;
  EXPECT_EQ(plan::find_fault(plan), std::nullopt);
  return plan;
}

/// The program that embeds a runner: it has the first GPU's context current.
class Host {
 public:
  Host() {
    EXPECT_EQ(cuInit(0), CUDA_SUCCESS);
    cuDevicePrimaryCtxRetain(&context_, 0);
    cuCtxPushCurrent(context_);
  }
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() {
    CUcontext current = nullptr;
    cuCtxPopCurrent(&current);
    EXPECT_EQ(current, context_);
    cuDevicePrimaryCtxRelease(0);
  }

  const simulator::Counts& counts() const { return simulator::Driver::instance().context(context_).counts; }

  static std::byte* allocate(size_t bytes) {
    CUdeviceptr address = 0;
    EXPECT_EQ(cuMemAlloc(&address, bytes), CUDA_SUCCESS);
    return reinterpret_cast<std::byte*>(address);
  }

  template <class T>
  static std::byte* upload(const T& value, CUstream stream) {
    std::byte* address = allocate(sizeof value);
    cuMemcpyHtoDAsync(reinterpret_cast<CUdeviceptr>(address), &value, sizeof value, stream);
    return address;
  }

  template <class T>
  static T download(void* address, CUstream stream) {
    T value{};
    cuMemcpyDtoHAsync(&value, reinterpret_cast<CUdeviceptr>(address), sizeof value, stream);
    cuStreamSynchronize(stream);
    return value;
  }

 private:
  CUcontext context_ = nullptr;
};

using Counts = std::array<float, kCounts>;

/// Its one entry is the product of the states a and b, into c. The fallback kernel only marks c[0].
plan::Plan product_plan(const plan::LibraryProduct& product) {
  plan::Plan plan = cuda_plan();
  plan.state.clear();
  plan.kernels = {{.name = "mark", .block_threads = 1}};
  plan::Variant variant{
      .launches = {{.action = plan::TunedCall{{{0, {0, 1, 2}}}, plan::LibraryRoute{product, {0, 1, 2}}},
                    .arguments = {{0}, {1}, {2, plan::Access::write}}}}};
  for (const char* name : {"a", "b", "c"}) {
    variant.buffers.push_back({name, plan::Space::state, std::ssize(plan.state), 0, kProductElements * 4});
    plan.state.push_back({{name, {DType::f32, {kProductElements}}}, {1}});
  }
  complete_arguments(variant);
  plan.entries = {{"multiply", {variant}}};
  EXPECT_EQ(plan::find_fault(plan), std::nullopt);
  return plan;
}

/// c, when each element of a and b holds its own position.
Values multiply(const plan::LibraryProduct& product) {
  Instance instance(share(product_plan(product)));
  Values positions(kProductElements);
  std::iota(positions.begin(), positions.end(), 0);
  for (const char* name : {"a", "b"}) {
    instance.write_state(name, io::HostTensor::from_values({DType::f32, {kProductElements}}, positions));
  }
  instance.run(0, 0, {}, {});
  return instance.read_state("c").values();
}

Values multiply_plainly(const plan::LibraryProduct& product) {
  Values c(kProductElements);
  for (int64_t batch = 0; batch < product.batch; ++batch) {
    const auto at = [&](const plan::Matrix& matrix, int64_t row, int64_t column) {
      return matrix.offset + batch * matrix.batch_stride + row * matrix.row_stride +
             column * matrix.column_stride;
    };
    for (int64_t i = 0; i < product.m; ++i) {
      for (int64_t j = 0; j < product.n; ++j) {
        for (int64_t k = 0; k < product.k; ++k) {
          c[at(product.c, i, j)] += static_cast<double>(at(product.a, i, k) * at(product.b, k, j));
        }
      }
    }
  }
  return c;
}

class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    set("GRADPLAN_CUDA_DRIVER", SIMULATED_DRIVER);
    set("GRADPLAN_CUBLASLT", SIMULATED_CUBLASLT);
    set("GRADPLAN_TUNING", "unchecked");  // A product's kernel here only shows that it ran.
    set("GRADPLAN_CACHE_DIR", "/dev/null");
    set("GRADPLAN_SIMULATOR_FAULT_LOG", folder_.path() + "/faults");
  }

  void TearDown() override {
    for (const char* name : variables_) unsetenv(name);
    EXPECT_TRUE(folder_.list().empty()) << "the simulator found a fault";
  }

  void set(const char* name, const std::string& value) {
    setenv(name, value.c_str(), 1);
    variables_.push_back(name);
  }

  static std::string refusal(const plan::Plan& plan = cuda_plan()) {
    return error_of([&] { const Instance instance(share(plan)); });
  }

 private:
  TemporaryFolder folder_;
  std::vector<const char*> variables_;
};

TEST_F(Cuda, RunsStepsFromAnyThreadAndSurvivesAFailedCheck) {
  for (const size_t traced : {0, 8}) {
    Instance instance(share(cuda_plan()), {.traced_launches = traced});
    EXPECT_EQ(count(instance, {0, 0, 0, 1, 4, 4}), 0);
    EXPECT_TRUE(mentions(error_of<runtime::DataError>([&] { count(instance, {0, 1, 5, 0, 0, 0}); }),
                         "label 5 at index [0,2]"));
    std::thread([&] { EXPECT_EQ(count(instance, {2, 2, 2, 2, 2, 0}), 6); }).join();
    instance.run(1, 0, {}, {});
    EXPECT_EQ(instance.read_state("counts").values(), (Values{4, 1, 5, 0, 2}));
    EXPECT_EQ(static_cast<bool>(mentions(instance.trace_json(), "tally")), traced > 0);
  }
}

TEST_F(Cuda, EveryStepButTheFirstReplaysOneGraph) {
  const Host host;
  Instance instance(share(two_stream_plan({{2, 4, 7}})));
  for (int step = 0; step < 4; ++step) EXPECT_EQ(count(instance, {}), 42 * step);
  EXPECT_EQ(host.counts().graphs_instantiated, 1U);
  EXPECT_EQ(host.counts().graphs_launched, 3U);
}

TEST_F(Cuda, AVeryLongLoopReplaysAGraphOfSomeOfItsTrips) {
  struct Case {
    std::vector<plan::Loop> loops;
    float tallies;
    uint64_t graphs;
    uint64_t launches;
  };
  for (const auto& [loops, tallies, graphs, launches] :
       {Case{{{2, 4, 4101}}, 4101, 3, 4}, Case{{{2, 4, 2}, {3, 4, 4097}}, 2 * 4097, 4, 7},
        Case{{{0, 1, 4097}}, 1, 3, 3}}) {
    const Host host;
    Instance instance(share(two_stream_plan(loops)));
    count(instance, {});
    EXPECT_EQ(count(instance, {}), 6 * tallies);
    EXPECT_EQ(instance.read_state("counts").value(0), 12 * tallies);
    EXPECT_EQ(host.counts().graphs_instantiated, graphs);
    EXPECT_EQ(host.counts().graphs_launched, launches);
  }
}

TEST_F(Cuda, TheNextBatchIsSentWhileAStepRuns) {
  for (const char* seed : {"0", "1", "2", "3"}) {
    set("GRADPLAN_SIMULATOR_SEED", seed);
    Instance instance(share(two_stream_plan()));
    const auto send = [&](int32_t label) {
      const Labels labels{label, label, label, label, label, label};
      instance.send(0, 0, std::array<const void*, 1>{labels.data()});
    };
    float total = 0;
    send(0);
    for (const int32_t next : {1, 5, 3}) {
      instance.start();
      send(next);
      const std::string error =
          error_of<runtime::DataError>([&] { instance.finish(std::array<void*, 1>{&total}); });
      EXPECT_EQ(static_cast<bool>(mentions(error, "label 5")), next == 3);
    }
    EXPECT_EQ(instance.read_state("counts").values(), (Values{6, 6, 0, 0, 0}));
  }
}

TEST_F(Cuda, ATraceHasARowForEachStream) {
  Instance instance(share(two_stream_plan({{2, 4, 2}})), {.traced_launches = 100});
  for (int step = 0; step < 2; ++step) count(instance, {});
  std::string rows;
  const nlohmann::json trace = nlohmann::json::parse(instance.trace_json());
  for (const nlohmann::json& event : trace["traceEvents"]) {
    if (event["ph"] != "X") continue;
    rows += std::to_string(event["tid"].get<int>());
    EXPECT_GT(event["dur"], 0);
  }
  EXPECT_EQ(rows, "001010001010");
}

TEST_F(Cuda, AnEmbeddedRunnerWorksInPlaceOnTheProgramsStreamsAndWaitsOnlyForTheCommitPoint) {
  using enum runtime::Placement;
  const Host program;
  const plan::Plan plan = two_stream_plan();
  const auto runner = runtime::make_cuda_runner(plan, {}, std::array{device, host, device, device});
  std::byte* block = Host::allocate(runner->block_bytes());
  CUstream side = nullptr;
  cuStreamCreate(&side, CU_STREAM_NON_BLOCKING);
  std::byte* counts = Host::upload(Counts{}, nullptr);
  std::vector<std::byte*> totals;
  for (CUstream stream : {CUstream{}, CUstream{}, side, CUstream{}}) {
    totals.push_back(Host::allocate(sizeof(float)));
    float lr = 2 * static_cast<float>(totals.size());
    runner->run(
        {block, std::array<void*, 4>{counts, &lr, Host::upload(Labels{}, stream), totals.back()}, stream});
    EXPECT_GE(program.counts().work_queued - program.counts().work_done, 3U);
  }
  EXPECT_EQ(program.counts().graphs_instantiated, 1U);
  EXPECT_EQ(Host::download<Counts>(counts, nullptr)[0], 60);
  EXPECT_EQ(Host::download<float>(totals[1], nullptr), 6);
  EXPECT_EQ(Host::download<float>(totals[3], nullptr), 36);

  float lr = 2;
  std::array<void*, 4> moved{Host::upload(Counts{1}, nullptr), &lr, Host::upload(Labels{}, nullptr),
                             totals[0]};
  for (int step = 0; step < 2; ++step) runner->run({block, moved, nullptr});
  EXPECT_EQ(program.counts().graphs_instantiated, 2U);
  moved[2] = Host::upload(Labels{0, -1}, nullptr);
  EXPECT_THROW(runner->run({block, moved, nullptr}), runtime::DataError);
  EXPECT_EQ(Host::download<Counts>(moved[0], nullptr)[0], 13);
  moved[0] = Host::allocate(2 * sizeof(Counts)) + 4;
  EXPECT_TRUE(mentions(error_of([&] { runner->run({block, moved, nullptr}); }), "'counts' must be aligned"));
  EXPECT_EQ(Host::download<Counts>(counts, nullptr)[0], 60);
}

TEST_F(Cuda, AnEmbeddedRunnerCopiesTensorsThatAreOnTheHost) {
  using enum runtime::Placement;
  const plan::Plan plan = two_stream_plan();
  for (const runtime::Placement placement : {host, host_one_way}) {
    const auto runner = runtime::make_cuda_runner(plan, {}, std::array{placement, host, host, host});
    Counts counts{1};
    Labels labels{};
    float lr = 2;
    float total = 0;
    for (int step = 0; step < 3; ++step)
      runner->run({nullptr, std::array<void*, 4>{&counts, &lr, &labels, &total}, nullptr});
    EXPECT_EQ(std::pair(total, counts[0]),
              placement == host ? std::pair(13.0F, 19.0F) : std::pair(1.0F, 1.0F));
  }
}

/// It shows `total` before it needs `lr`.
plan::Plan paused_plan() {
  plan::Plan plan = two_stream_plan();
  plan::Variant& variant = plan.entries[0].variants[0];
  variant.pauses = {{.name = "total", .launch = 2, .output = 0}};
  variant.commit_point = 2;
  variant.buffers[5].after = 1;
  EXPECT_EQ(plan::find_fault(plan), std::nullopt);
  return plan;
}

TEST_F(Cuda, APauseEndsAGraphAndNothingIsCopiedTwice) {
  using enum runtime::Placement;
  const Host program;
  const plan::Plan plan = paused_plan();
  const auto runner = runtime::make_cuda_runner(plan, {}, std::array{device, host, device, host});
  float lr = 2;
  float total = -1;
  const std::array<void*, 4> tensors{Host::upload(Counts{}, nullptr), &lr, Host::upload(Labels{}, nullptr),
                                     &total};
  for (int step = 0; step < 5; ++step) {
    const uint64_t queued = program.counts().work_queued;
    const int stop = step < 4 ? 1 : 0;
    if (stop > 0)
      runner->run(
          {.tensors = std::array<void*, 4>{tensors[0], nullptr, tensors[2], &total}, .to_pause = stop});
    runner->run({.tensors = tensors, .from_pause = stop});
    EXPECT_EQ(total, 6 * step);
    // Four kernels, and one copy each of the labels, the total, the rate and the status.
    EXPECT_EQ(program.counts().work_queued - queued, 8U);
    EXPECT_GT(program.counts().work_queued, program.counts().work_done);
  }
  EXPECT_EQ(program.counts().graphs_instantiated, 2U);
  EXPECT_EQ(program.counts().graphs_launched, 8U);
}

TEST_F(Cuda, ADummyAddressOfLateStateCostsNoGraph) {
  using enum runtime::Placement;
  const Host program;
  const plan::Plan plan = paused_plan();
  const auto runner = runtime::make_cuda_runner(plan, {}, std::array{device, device, device, device});
  const std::array<void*, 4> tensors{Host::upload(Counts{}, nullptr), Host::upload(2.0F, nullptr),
                                     Host::upload(Labels{}, nullptr), Host::allocate(sizeof(float))};
  std::array<void*, 4> early = tensors;
  for (int step = 0; step < 5; ++step) {
    early[1] = reinterpret_cast<void*>(static_cast<uintptr_t>(step));
    runner->run({.tensors = early, .to_pause = 1});
    EXPECT_EQ(Host::download<float>(tensors[3], nullptr), 6 * step);
    runner->run({.tensors = tensors, .from_pause = 1});
  }
  EXPECT_EQ(program.counts().graphs_instantiated, 2U);
}

TEST_F(Cuda, AnInstanceOnAnotherGpuLeavesTheCurrentContextAlone) {
  set("GRADPLAN_SIMULATOR_DEVICES", "2");
  const Host host;
  Instance instance(share(cuda_plan()), {.device = 1});
  count(instance, {});
  EXPECT_EQ(host.counts().work_queued, 0U);
  EXPECT_TRUE(mentions(error_of([] { const Instance third(share(cuda_plan()), {.device = 2}); }),
                       "there is no GPU 2: the NVIDIA driver found 2 GPUs"));
}

TEST_F(Cuda, LargeStateArrivesWhole) {
  plan::Plan plan = cuda_plan();
  const StateVariable large{
      "w", {DType::f64, {600'001}}, StateRole::parameter, {Initializer::Kind::uniform, 0, 1}};
  plan.state.push_back({large, {1}});
  EXPECT_TRUE(Instance(share(plan), {.seed = 3}).read_state("w") == runtime::initial_value(large, 3));
}

TEST_F(Cuda, TheLibraryMultipliesEveryLayout) {
  for (const plan::Matrix& a : {plan::Matrix{0, 12, 4, 1}, {1, 21, 1, 5}, {2, 0, 6, 1}}) {
    for (const plan::Matrix& b : {plan::Matrix{0, 20, 5, 1}, {3, 25, 1, 4}}) {
      for (const int64_t batch : {1, 2}) {
        const plan::LibraryProduct product{batch, 3, 5, 4, a, b, {1, 19, 6, 1}};
        EXPECT_EQ(multiply(product), multiply_plainly(product));
      }
    }
  }
}

TEST_F(Cuda, TheLibraryMultipliesVectors) {
  const plan::Matrix unit{0, 0, 1, 1};
  for (const plan::LibraryProduct& product :
       {plan::LibraryProduct{1, 1, 1, 4, unit, unit, unit}, {1, 3, 5, 1, unit, unit, {0, 0, 5, 1}}}) {
    EXPECT_EQ(multiply(product), multiply_plainly(product));
  }
}

TEST_F(Cuda, AProductFallsBackOnItsKernel) {
  const plan::Matrix square{0, 0, 2, 1};
  set("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS", "0");
  EXPECT_EQ(multiply({1, 2, 2, 2, square, square, square})[0], kFallbackMark);
  set("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS", "1");
  set("GRADPLAN_CUBLASLT", "/no/such/library.so");
  EXPECT_EQ(multiply({1, 2, 2, 2, square, square, square})[0], kFallbackMark);
}

/// Whether the trace of a product says that the library ran it.
bool library_multiplies() {
  const plan::Matrix square{0, 0, 2, 1};
  Instance instance(share(product_plan({1, 2, 2, 2, square, square, square})), {.traced_launches = 1});
  instance.run(0, 0, {}, {});
  const bool has_run = nlohmann::json::parse(instance.trace_json())["traceEvents"][0]["args"].at("cublaslt");
  EXPECT_EQ(has_run, instance.read_state("c").value(0) != kFallbackMark);
  return has_run;
}

TEST_F(Cuda, ATraceSaysWhetherTheLibraryRan) {
  EXPECT_TRUE(library_multiplies());
  set("GRADPLAN_SIMULATOR_CUBLASLT_ALGORITHMS", "0");
  EXPECT_FALSE(library_multiplies());
}

TEST_F(Cuda, ALoadedLibraryComesBeforeANewerOne) {
  EXPECT_EQ(runtime::cuda::places_of("GRADPLAN_UNSET", {"libc.so.7", "libc.so.6"}),
            (std::vector<std::string>{"libc.so.6", "libc.so.7"}));
}

TEST_F(Cuda, LargeSharedMemoryIsReservedOrRefused) {
  plan::Plan plan = cuda_plan();
  plan.kernels[3].scratch_bytes = 100 << 10;
  Instance instance(share(plan));
  EXPECT_EQ(count(instance, {}), 0);
  plan.kernels[3].scratch_bytes = 200 << 10;
  EXPECT_TRUE(mentions(refusal(plan), "needs 200 KiB of shared memory"));
}

TEST_F(Cuda, RefusesWithoutADriver) {
  set("GRADPLAN_CUDA_DRIVER", "/no/such/library.so");
  EXPECT_TRUE(mentions(refusal(), "no NVIDIA driver was found"));
}

TEST_F(Cuda, RefusesAnOldDriver) {
  set("GRADPLAN_SIMULATOR_DRIVER_VERSION", "10020");
  EXPECT_TRUE(mentions(refusal(), "driver is too old"));
}

TEST_F(Cuda, RefusesWithoutAGpu) {
  set("GRADPLAN_SIMULATOR_DEVICES", "0");
  EXPECT_TRUE(mentions(refusal(), "found no GPU"));
}

TEST_F(Cuda, RefusesAnOlderGpu) {
  plan::Plan plan = cuda_plan();
  plan.arch = "sm_90";
  EXPECT_TRUE(mentions(refusal(plan), "for sm_90 or newer"));
}

TEST_F(Cuda, RefusesTooLittleMemory) {
  plan::Plan plan = cuda_plan();
  plan.arena_bytes = int64_t{1} << 40;
  EXPECT_TRUE(mentions(refusal(plan), "too little GPU memory: the plan needs 1.00 TiB"));
}

}  // namespace
}  // namespace gradplan::test
